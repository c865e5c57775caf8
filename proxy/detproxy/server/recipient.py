"""Whoever gets an answer: a caller, or one item of a caller's list."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from detproxy.dialects.answer import Headers, Reply
from detproxy.dialects.base import Dialect
from detproxy.dialects.documents import Json
from detproxy.pinning.plan import Plan
from detproxy.reasons import Outcome, Reason, Refusal, Refused


class Recipient(ABC):
    """Writing raises `Refused` if it has gone or does not read."""

    __slots__ = ("items", "outcome", "plan", "reason", "status")

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.status: int | None = None  # once its response has begun
        self.items: Sequence[Recipient] = ()  # of its list of prompts
        # How it will be counted, unless it gets further.
        self.outcome = Outcome.ERROR
        self.reason: Reason | None = Refusal.CALLER_LEFT

    def count_as(self, outcome: Outcome, reason: Reason | None = None) -> None:
        self.outcome, self.reason = outcome, reason

    @abstractmethod
    async def send(self, reply: Reply, headers: Headers) -> None:
        """A whole response."""

    @abstractmethod
    async def open(self, status: int, headers: Headers) -> None: ...

    @abstractmethod
    async def write(self, data: bytes) -> None: ...

    def write_now(self, data: bytes) -> bool:
        """Returns False, with nothing written, if that could mean a wait or an error."""
        return False

    @abstractmethod
    def cut(self) -> None:
        """Ends the response so that it is seen to fail."""


def error_in(dialect: Dialect, refused: Refused) -> Json:
    return dialect.error(refused.status, refused.reason, f"detproxy: {refused}")


def reply_headers(reply: Reply, status: str, *more: tuple[str, str]) -> Headers:
    """The engine's headers and ours. `Cache-Status` lists the cache nearest the engine first."""
    ours = ("content-length", "cache-status", *(name.lower() for name, _ in more))
    headers = [header for header in reply.headers if header[0].lower() not in ours]
    if reply.streamed and not reply.header("x-accel-buffering"):
        headers.append(("X-Accel-Buffering", "no"))  # for an nginx in front of us
    nearer = [value for name, value in reply.headers if name.lower() == "cache-status"]
    return (*headers, *more, ("Cache-Status", ", ".join([*nearer, status])))
