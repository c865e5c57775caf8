"""Keeping a backend's knowledge of its replicas current."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from detproxy import logs
from detproxy.routing.backend import Backend
from detproxy.routing.members import Members
from detproxy.routing.replica import Replica
from detproxy.routing.survey import Finding, Surveyor
from detproxy.routing.transport import TransportError
from detproxy.tasks import Rounds, Tasks

_FAILURES_TO_EJECT = 5
_EJECTED_PROBES = 5  # probe intervals, times the number of ejections in a row
_LONGEST_EJECTION = 300
_CONFIRM_TIMEOUT = 10  # longer than a probe's: a busy engine should not cost an answer its pin


class Monitor:
    def __init__(
        self, backend: Backend, members: Members, surveyor: Surveyor, interval: float, tasks: Tasks
    ) -> None:
        self.on_news: Callable[[], None] = lambda: None
        self._backend = backend
        self._members = members
        self._surveyor = surveyor
        self._interval = interval
        self._sweeps = Rounds(self._sweep, tasks)
        self._confirmations = Rounds(self._identify, tasks)

    async def sweep(self) -> None:
        """Finds the replicas, and probes each."""
        await self._sweeps.run(self._backend)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            await self.sweep()

    def unreachable(self, replica: Replica, error: TransportError) -> None:
        """A request could not connect. The replica is down until its next good probe."""
        if not error.ours:
            self._set_health(replica, up=False, problem=str(error))
            self._elect()

    def observe(self, replica: Replica, *, failed: bool) -> None:
        """Ejects a replica that passes its probes and keeps failing generations."""
        if not failed:
            replica.failures = replica.ejections = 0
            return
        replica.failures += 1
        replicas = self._backend.replicas
        # Never more than half: some engines answer a caller's bad input with 500.
        room = sum(other.ejected for other in replicas) < len(replicas) // 2
        if replica.failures >= _FAILURES_TO_EJECT and room and not replica.ejected:
            replica.failures = 0
            replica.ejections += 1
            seconds = min(replica.ejections * _EJECTED_PROBES * self._interval, _LONGEST_EJECTION)
            replica.ejected_until = monotonic() + seconds
            replica.times_ejected.inc()
            logs.warning("a replica is ejected", **replica.place._asdict(), seconds=seconds)
            self.on_news()

    async def confirms(self, replica: Replica, model: str, expected: str | None) -> bool:
        """Whether the replica, asked after a generation, still has the identity it had before."""
        vouched = bool(self._backend.revision)
        if expected is None:
            return vouched
        found = await self._confirmations.run(replica)
        return found.description.identity_of(model) == expected if found.description else vouched

    def _set_health(self, replica: Replica, *, up: bool, problem: str = "") -> None:
        if (up, problem) != (replica.up, replica.problem):
            if problem:
                state = "is not identified" if up else "is down"
                logs.warning(f"a replica {state}", **replica.place._asdict(), why=problem)
            else:
                logs.info("a replica is up", **replica.place._asdict())
        replica.up, replica.problem = up, problem

    async def _sweep(self, backend: Backend) -> None:
        backend.replicas = await self._members.current()
        await asyncio.gather(*map(self._probe, backend.replicas))
        self._elect()  # only now, so that at the start no minority leads by having answered first

    def _elect(self) -> None:
        self._backend.elect()
        self.on_news()

    async def _probe(self, replica: Replica) -> None:
        sent = monotonic()
        found = await self._surveyor.survey(replica.transport, replica.engine)
        self._note(replica, found, sent)
        replica.account()
        if found.warning and not replica.warning:
            replica.warning = found.warning
            logs.warning(found.warning, **replica.place._asdict())
        vouched = found.up and found.engine and self._backend.revision
        self._set_health(replica, up=found.up, problem="" if vouched else found.problem)

    async def _identify(self, replica: Replica) -> Finding:
        sent = monotonic()
        found = await self._surveyor.identify(replica.transport, replica.engine, _CONFIRM_TIMEOUT)
        if found.description and replica.description:  # it did not ask for the build
            build = replica.description.build
            found = replace(found, description=replace(found.description, build=build))
        if self._note(replica, found, sent):
            self._elect()
        return found

    def _note(self, replica: Replica, found: Finding, sent: float) -> bool:
        """Returns whether the replica turned out to serve something else."""
        if not (found.engine and (found.up or found.description)) or sent < replica.described:
            return False
        before = replica.engine, replica.description
        if found.description or found.engine is not replica.engine:
            replica.engine, replica.description = found.engine, found.description
            replica.described = sent
        return before != (replica.engine, replica.description)
