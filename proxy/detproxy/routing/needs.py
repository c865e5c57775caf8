"""What a request asks of the replica that gets it, and which replicas meet that best."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from detproxy.dialects.base import Dialect
from detproxy.routing.replica import Replica


class Strictness(Enum):
    EXEMPT = auto()  # it does not run the model, so it may go to a solo replica at any time
    UNWANTED = auto()  # a strict replica only where there is no shared pool
    PREFERRED = auto()
    REQUIRED = auto()


@dataclass(frozen=True, slots=True)
class Needs:
    strictness: Strictness
    accepts: Callable[[Replica], bool] = lambda _: True
    # A generation changes nothing in the engine, so it may be sent again although it is a POST.
    repeatable: bool = False
    stream: Dialect | None = None  # the dialect, if the reply is to be a stream
    # Told True when it will run to its end whoever leaves, and False if it is sent back to queue.
    on_solo: Callable[[bool], None] = lambda _: None

    @classmethod
    def of(cls, replica: Replica, unless: Callable[[], bool] = lambda: False) -> Self:
        """For a generation on this replica and no other."""
        strictness = Strictness.REQUIRED if replica.strict else Strictness.UNWANTED
        return cls(strictness, lambda other: other is replica and not unless(), repeatable=True)


def best(replicas: Iterable[Replica], avoided: Replica | None) -> list[Replica]:
    """Those with the least drawbacks. A pool that is all down is tried: the news may be old."""
    ranks = {replica: (*replica.drawbacks, replica is avoided) for replica in replicas}
    least = min(ranks.values(), default=None)
    return [replica for replica, rank in ranks.items() if rank == least]
