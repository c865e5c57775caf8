"""What is to be done with a request."""

from collections.abc import Iterator
from dataclasses import dataclass

from detproxy.answers.directives import Directive
from detproxy.answers.key import KeyParts
from detproxy.dialects.answer import Form
from detproxy.dialects.base import Dialect
from detproxy.dialects.documents import Json, serialise
from detproxy.engines.base import Decoding, Engine
from detproxy.reasons import Bypass, Unpinned
from detproxy.routing.dispatch import Dispatcher
from detproxy.routing.transport import Call


@dataclass(frozen=True, slots=True)
class Relay:
    """Not pinnable: its bytes pass untouched."""

    dispatcher: Dispatcher
    reason: Bypass
    stream: Dialect | None = None  # the dialect, if it asks for a streamed generation


@dataclass(frozen=True, slots=True)
class Plan:
    """Pinnable. It holds nothing large, since the index keeps it."""

    dispatcher: Dispatcher
    key: str
    parts: KeyParts
    model: str
    engine: Engine
    dialect: Dialect
    decoding: Decoding
    form: Form
    converts: bool  # whether one pin serves both forms
    choices: int
    directives: frozenset[Directive]
    unpinned: Unpinned | None  # why a new answer to it must not be pinned
    audited: bool


@dataclass(frozen=True, slots=True)
class PromptList:
    """Pinnable prompt by prompt, so that neither the size of a batch nor its order matters."""

    call: Call
    body: Json
    prompts: list[object]

    def calls(self) -> Iterator[Call]:
        for prompt in self.prompts:
            yield self.call._replace(body=serialise(self.body | {"prompt": prompt}))
