"""The ways in which a flight can end, and whom each concerns."""

from dataclasses import dataclass
from typing import Protocol

from detproxy.answers.directives import Directive
from detproxy.dialects.answer import Reply
from detproxy.pinning.plan import Plan
from detproxy.reasons import Refusal, Refused, Unpinned
from detproxy.routing.transport import Call
from detproxy.stores.tier import Held


@dataclass(frozen=True, slots=True)
class Pinned:
    held: Held
    reply: Reply | None = None  # as the engine gave it, if this flight's generation won
    rest: bytes = b""  # what live callers have yet to get
    found: bool = False  # the pin was there before anyone generated
    waited: bool = False  # another instance generated it


@dataclass(frozen=True, slots=True)
class NotPinned:
    reason: Unpinned
    reply: Reply | None = None
    rest: bytes = b""
    cut: bool = False


@dataclass(frozen=True, slots=True)
class Again:
    """The ending was not this caller's, who must ask for itself."""


Ending = Pinned | NotPinned | Refused | Again


class Asking(Protocol):
    plan: Plan
    call: Call
    second_try: bool


def ending_for(caller: Asking, leader: Asking, ending: Ending) -> Ending:
    if caller.second_try:
        return ending
    if isinstance(ending, Refused) and _unsent(ending):
        # A model that changed gives a new key, and another caller may be free to spill.
        freer = Directive.STRICT in leader.plan.directives - caller.plan.directives
        return Again() if freer or ending.reason is Refusal.NO_REPLICA else ending
    if caller is leader or not _about_the_caller(ending):
        return ending
    # A 400 can be about a field that the key leaves out, and so about one body alone.
    same_fault = _status(ending) not in (401, 403) and caller.call.body == leader.call.body
    return ending if same_fault else Again()


def holds_others_up(ending: Ending) -> bool:
    """Whether other instances, each in its turn, would likely come to the same unpinned end."""
    stopped = isinstance(ending, Refused) and ending.reason is Refusal.SHUTTING_DOWN
    return not (
        isinstance(ending, Pinned) or stopped or _unsent(ending) or _about_the_caller(ending)
    )


def _status(ending: Ending) -> int | None:
    return ending.reply.status if isinstance(ending, NotPinned) and ending.reply else None


def _unsent(ending: Ending) -> bool:
    return isinstance(ending, Refused) and ending.reason in (Refusal.NO_REPLICA, Refusal.QUEUE_FULL)


def _about_the_caller(ending: Ending) -> bool:
    return _status(ending) in (400, 401, 403, 413, 415, 422)
