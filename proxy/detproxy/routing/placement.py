"""Choosing a replica: the strict pool's line, spills, and the least busy of the shared pool."""

import asyncio
import random
from collections.abc import Callable
from time import monotonic

from detproxy.config import Strict
from detproxy.metrics import Metrics
from detproxy.reasons import Refusal, Refused
from detproxy.routing.backend import Backend
from detproxy.routing.needs import Needs, Strictness, best
from detproxy.routing.queue import StrictQueue, Ticket
from detproxy.routing.replica import Replica

_CALM = 10  # seconds after a sign of overload
_REST = 0.01, 0.03  # uneven, so that instances which share a replica do not keep colliding


class Placement:
    def __init__(self, backend: Backend, strict: Strict, metrics: Metrics) -> None:
        self.queue = StrictQueue(
            strict.queue, lambda: any(r.strict and r.free for r in backend.replicas)
        )
        self._backend = backend
        self._strict = strict
        self._waits = metrics.strict_wait.labels(backend.name)
        self._spills = metrics.strict_spills.labels(backend.name)
        self._requeues = metrics.strict_requeues.labels(backend.name)
        metrics.strict_queue.labels(backend.name).set_function(lambda: len(self.queue))

    async def place(self, needs: Needs, ticket: Ticket, avoided: Replica | None) -> Replica:
        """A replica that the request has entered, unless it is exempt. Or raises `Refused`."""
        backend, strictness = self._backend, needs.strictness
        if strictness is Strictness.EXEMPT:
            return self._least_busy(needs, avoided, strict=not backend.has_shared)

        def strict_pool() -> list[Replica]:
            return best((r for r in backend.replicas if r.strict and needs.accepts(r)), avoided)

        def sound_strict_pool() -> list[Replica]:
            return [r for r in strict_pool() if not any(r.drawbacks)]

        # With nowhere to spill to, waiting is better than failing.
        shared = any(r.up and not r.strict and needs.accepts(r) for r in backend.replicas)
        preferred = strictness is Strictness.PREFERRED and backend.has_strict
        if preferred and not shared and sound_strict_pool():
            strictness = Strictness.REQUIRED
        if strictness is Strictness.REQUIRED or not backend.has_shared:
            if replica := await self.queue.take(ticket, strict_pool, self._strict.timeout):
                return replica
            raise Refused(Refusal.QUEUE_FULL) if strict_pool() else self._nowhere(strict=True)
        if preferred:
            if replica := await self.queue.take(ticket, sound_strict_pool, self._strict.wait):
                return replica
            self._spills.inc(not ticket.spilled)  # once, however often it is retried
            ticket.spilled = True
        replica = self._least_busy(needs, avoided, strict=False)
        replica.enter()
        return replica

    def spare(self, accepts: Callable[[Replica], bool]) -> Replica | None:
        """One that can take an audit now, at no caller's cost."""
        backend, calm = self._backend, monotonic() - _CALM
        fit = [
            replica
            for replica in backend.replicas
            if replica.up and replica.free and replica.overloaded < calm and accepts(replica)
            if not (replica.solo and backend.has_shared)
        ]
        return random.choice(fit) if fit and not len(self.queue) else None

    def sent_back(self, replica: Replica) -> None:
        """Another instance is using the replica."""
        self._requeues.inc()
        replica.room = replica.outstanding
        replica.contended = replica.solo
        self._rest(replica, random.uniform(*_REST))

    def give_way(self, replica: Replica) -> None:
        """After our turn on a contended replica. Sending at once would keep the other out."""
        if replica.contended and not replica.resting:
            replica.contended = False
            self._rest(replica, max(_REST))

    def note_wait(self, ticket: Ticket) -> None:
        if ticket.waited is not None:
            self._waits.observe(ticket.waited)

    def _rest(self, replica: Replica, seconds: float) -> None:
        def wake() -> None:
            replica.resting = False
            self.queue.advance()

        replica.resting = True
        asyncio.get_running_loop().call_later(seconds, wake)

    def _least_busy(self, needs: Needs, avoided: Replica | None, *, strict: bool) -> Replica:
        pool = [r for r in self._backend.replicas if r.strict == strict and needs.accepts(r)]
        if not pool:
            raise self._nowhere(strict=strict)
        return min(best(pool, avoided), key=lambda replica: replica.load)

    def _nowhere(self, *, strict: bool) -> Refused:
        named = self._backend.has_strict if strict else self._backend.has_shared
        if not (self._backend.has_shared or self._backend.has_strict):
            return Refused(Refusal.UNREACHABLE, "This run is frozen.")
        if named and not any(replica.strict == strict for replica in self._backend.replicas):
            return Refused(Refusal.UNREACHABLE, "Its name does not resolve.")
        return Refused(Refusal.NO_REPLICA)
