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


class _Waiter(NamedTuple):
    arrived: float
    candidates: Candidates
    turn: asyncio.Future[Replica | None]


class StrictQueue:
    def __init__(self, places: int) -> None:
        self._places = places
        self._line: list[_Waiter] = []

    def __len__(self) -> int:
        return len(self._line)

    async def take(self, ticket: Ticket, candidates: Candidates, limit: float) -> Replica | None:
        """A replica, already entered. None if the line is full, time is up or none would do."""
        returning, left = ticket.waited is not None, ticket.arrived + limit - monotonic()
        if returning and left <= 0:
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
        """Gives free replicas to those who wait. Called whenever a replica's state has changed."""
        waiting = []
        for waiter in self._line:
            candidates = waiter.candidates()
            if free := [replica for replica in candidates if replica.free]:
                replica = min(free, key=lambda replica: replica.load)
                replica.enter()
                waiter.turn.set_result(replica)
            elif candidates:
                waiting.append(waiter)
            else:
                waiter.turn.set_result(None)
        self._line = waiting
