"""One request's stay on one replica."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from time import monotonic

from detproxy.dialects import forms
from detproxy.dialects.base import Dialect
from detproxy.routing.replica import Replica
from detproxy.routing.transport import Call, Response, TransportError
from detproxy.tasks import Tasks

_FIRST_EVENT = 2**16


class Visit(Response):
    """The replica's reply. `on_end` is called once the replica is rid of the request."""

    def __init__(
        self, replica: Replica, tasks: Tasks, on_end: Callable[["Visit"], None], *, solo: bool
    ) -> None:
        self.replica = replica
        self.description = replica.description  # a probe may replace it during the request
        self.began = monotonic()
        self.status = 0
        self.error: TransportError | None = None
        self._tasks = tasks
        self._on_end = on_end
        self._solo = solo
        self._sending: asyncio.Task[Response] | None = None
        self._response: Response | None = None
        self._peeked = b""

    async def begin(self, call: Call) -> None:
        try:
            if self._solo:
                self._sending = self._tasks.spawn(self.replica.transport.send(call))
                self._response = await asyncio.shield(self._sending)
            else:
                self._response = await self.replica.transport.send(call)
        except TransportError as error:
            self.error = error
            raise
        self.status, self.headers = self._response.status, self._response.headers

    async def turned_away(self, dialect: Dialect | None) -> bool:
        """Whether the engine is at its limit. In a stream, TGI says so under status 200."""
        if self.status == 429:
            return True
        if self.status != 200 or dialect is None:
            return False
        seen, event = b"", None
        with suppress(TransportError):  # the next read raises it again
            while not event and len(seen) < _FIRST_EVENT and (chunk := await self.read()):
                seen += chunk
                event = forms.first_payload(dialect, seen)
        self._peeked = seen
        return bool(event and forms.is_overload(dialect, event))

    async def read(self) -> bytes:
        assert self._response is not None
        if peeked := self._peeked:
            self._peeked = b""
            return peeked
        if self.error:
            raise self.error
        try:
            return await self._response.read()
        except TransportError as error:
            self.error = error
            raise

    def close(self) -> None:
        if self._sending and not self.error:
            self._tasks.spawn(self._see_out(self._sending))
            return
        if self._response:
            self._response.close()
        self._on_end(self)

    async def _see_out(self, sending: asyncio.Task[Response]) -> None:
        """An engine notices a hang-up late, and would run the next request beside this one."""
        try:
            with suppress(TransportError), closing(await sending) as response:
                while await response.read():
                    pass
        finally:
            self._on_end(self)
