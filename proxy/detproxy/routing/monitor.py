"""Keeping a backend's knowledge of its replicas current."""

import asyncio
from time import monotonic

from detproxy import logs
from detproxy.metrics import Metrics
from detproxy.routing.backend import Backend
from detproxy.routing.replica import Replica
from detproxy.routing.survey import Finding, Surveyor
from detproxy.tasks import Rounds, Tasks

_CONFIRM_TIMEOUT = 10  # longer than a probe's: a busy engine should not cost an answer its pin


class Monitor:
    def __init__(
        self, backend: Backend, surveyor: Surveyor, metrics: Metrics, tasks: Tasks
    ) -> None:
        self._backend = backend
        self._surveyor = surveyor
        self._metrics = metrics
        self._sweeps = Rounds(self._sweep, tasks)
        self._confirmations = Rounds(self._identify, tasks)

    async def sweep(self) -> None:
        """Probes every replica."""
        await self._sweeps.run(self._backend)

    async def watch(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            await self.sweep()

    async def confirms(self, replica: Replica, model: str, expected: str | None) -> bool:
        """Whether the replica, asked after a generation, still has the identity it had before."""
        vouched = bool(self._backend.revision)
        if expected is None:
            return vouched
        found = await self._confirmations.run(replica)
        return found.description.identity_of(model) == expected if found.description else vouched

    def set_health(self, replica: Replica, *, up: bool, problem: str = "") -> None:
        if (up, problem) != (replica.up, replica.problem):
            if problem:
                state = "is not identified" if up else "is down"
                logs.warning(f"a replica {state}", **replica.place._asdict(), why=problem)
            else:
                logs.info("a replica is up", **replica.place._asdict())
        replica.up, replica.problem = up, problem
        self._metrics.replica_up.labels(*replica.place).set(up)

    async def _sweep(self, backend: Backend) -> None:
        await asyncio.gather(*map(self._probe, backend.replicas))
        # Only now, so that at the start no minority leads by having answered first.
        backend.elect()

    async def _probe(self, replica: Replica) -> None:
        sent = monotonic()
        found = await self._surveyor.survey(replica.url, replica.engine)
        self._note(replica, found, sent)
        vouched = found.up and found.engine and self._backend.revision
        self.set_health(replica, up=found.up, problem="" if vouched else found.problem)

    async def _identify(self, replica: Replica) -> Finding:
        sent = monotonic()
        found = await self._surveyor.identify(replica.url, replica.engine, _CONFIRM_TIMEOUT)
        if self._note(replica, found, sent):
            self._backend.elect()
        return found

    def _note(self, replica: Replica, found: Finding, sent: float) -> bool:
        """Returns whether the replica turned out to serve something else."""
        if not found.engine or sent < replica.described:
            return False
        before = replica.engine, replica.description
        if found.description or found.engine is not replica.engine:
            replica.engine, replica.description = found.engine, found.description
            replica.described = sent
        return before != (replica.engine, replica.description)
