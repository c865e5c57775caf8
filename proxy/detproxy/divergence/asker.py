"""Putting greedy questions of our own to an engine, or to a proxy in front of one."""

from contextlib import closing
from dataclasses import dataclass
from typing import Self

from detproxy.config import BackendSettings
from detproxy.dialects import forms
from detproxy.dialects.answer import Answer, Reply
from detproxy.dialects.base import Dialect
from detproxy.dialects.documents import Json, serialise
from detproxy.engines import ENGINES
from detproxy.engines.base import Description, Engine
from detproxy.reasons import Broken
from detproxy.routing.survey import Surveyor
from detproxy.routing.transport import Call, Transport, TransportError, bearer

_REPLY_LIMIT = 2**26


class EngineError(Exception):
    """The engine cannot be asked. The text is one line for the operator."""


@dataclass(frozen=True)
class Asker:
    transport: Transport
    url: str
    api_key: str | None
    engine: Engine
    description: Description
    model: str
    path: str

    @classmethod
    async def of(cls, transport: Transport, url: str, settings: BackendSettings) -> Self:
        key = settings.probe_key()
        found = await Surveyor(ENGINES.get(settings.engine), key).survey(transport)
        if not (found.up and found.engine and found.description):
            raise EngineError(f"{url}: {found.problem}")
        model, path = next(iter(found.description.models), ""), next(iter(found.engine.routes))
        return cls(transport, url, key, found.engine, found.description, model, path)

    @property
    def dialect(self) -> Dialect:
        return self.engine.routes[self.path][0]

    def question(self, prompt: str, tokens: int) -> Json:
        return self.dialect.question(self.model, prompt, tokens)

    async def ask(self, question: Json) -> Answer:
        headers = (("Content-Type", "application/json"), *bearer(self.api_key))
        call = Call("POST", self.path, headers, serialise(question))
        try:
            with closing(await self.transport.send(call)) as response:
                body = await response.read_all(_REPLY_LIMIT)
            streamed = self.dialect.form(question).stream
            return forms.read(self.dialect, Reply(response.status, (), body, streamed))
        except TransportError as error:
            raise EngineError(f"{self.url}: {error}") from None
        except Broken as broken:
            said = body[:200].decode(errors="replace")
            why = f"gives {response.status}" if response.status != 200 else f"is {broken.reason}"
            raise EngineError(f"{self.url}{self.path} {why}: {said!r}") from None
