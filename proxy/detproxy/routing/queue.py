"""The line for a strict pool. It is first come, first served within one instance."""

import asyncio
import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from detproxy.routing.replica import Replica

Candidates = Callable[[], Sequence[Replica]]


@dataclass(slots=True)
class Ticket:
    """A place in line, which its holder keeps when a busy replica sends it back."""

    arrived: float = field(default_factory=monotonic)
    waited: float | None = None  # once it has been in line
    spilled: bool = False


class _Waiter(NamedTuple):
    arrived: float
    candidates: Candidates
    turn: asyncio.Future[Replica | None]


class StrictQueue:
    def __init__(self, places: int, any_free: Callable[[], bool]) -> None:
        self._places = places
        self._any_free = any_free
        self._line: list[_Waiter] = []

    def __len__(self) -> int:
        return len(self._line)

    async def take(self, ticket: Ticket, candidates: Candidates, limit: float) -> Replica | None:
        """A replica, already entered. None if the line is full, time is up or none would do."""
        returning, left = ticket.waited is not None, ticket.arrived + limit - monotonic()
        if (returning and left <= 0) or not candidates():
            return None
        turn: asyncio.Future[Replica | None] = asyncio.get_running_loop().create_future()
        waiter = _Waiter(ticket.arrived, candidates, turn)
        bisect.insort(self._line, waiter, key=lambda other: other.arrived)
        self.advance()
        try:
            if not turn.done() and (returning or len(self._line) <= self._places):
                await asyncio.wait([turn], timeout=max(left, 0))
        except asyncio.CancelledError:
            if turn.done() and (replica := turn.result()):  # its turn came as it left
                replica.leave()
                self.advance()
            raise
        finally:
            if not turn.done():
                self._line.remove(waiter)
        ticket.waited = monotonic() - ticket.arrived
        return turn.result() if turn.done() else None

    def advance(self) -> None:
        """Gives free replicas to those who wait, and looks no further once all are taken."""
        at = 0
        while at < len(self._line) and self._any_free():
            if _served(self._line[at]):
                del self._line[at]
            else:
                at += 1

    def review(self) -> None:
        """After news of the replicas, which may leave anyone with none that would do."""
        self._line = [waiter for waiter in self._line if not _served(waiter)]


def _served(waiter: _Waiter) -> bool:
    """Ends the wait, unless every replica that would do is taken."""
    candidates = waiter.candidates()
    replica = min((r for r in candidates if r.free), key=lambda r: r.load, default=None)
    if replica:
        replica.enter()
    elif candidates:
        return False
    waiter.turn.set_result(replica)
    return True
