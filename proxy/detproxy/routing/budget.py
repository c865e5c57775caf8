"""A cap on concurrent retries, so that an engine in trouble is not sent everything twice."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

_FLOOR, _SHARE = 8, 0.2
_POLL, _POLLS = 0.05, 200


class RetryBudget:
    def __init__(self, outstanding: Callable[[], int]) -> None:
        self._outstanding = outstanding
        self._spent = 0

    @contextmanager
    def attempt(self) -> Iterator[bool]:
        """Yields whether a retry may run inside."""
        allowed = self._spent < max(_FLOOR, _SHARE * self._outstanding())
        self._spent += allowed
        try:
            yield allowed
        finally:
            self._spent -= allowed

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[bool]:
        """Like `attempt`, for work that can wait a while for its turn."""
        for patience in reversed(range(_POLLS)):
            with self.attempt() as allowed:
                if allowed or not patience:
                    yield allowed
                    return
            await asyncio.sleep(_POLL)
