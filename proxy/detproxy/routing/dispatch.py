"""Getting a request to a replica, with another try where that is safe."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from time import monotonic

from detproxy.config import Strict
from detproxy.metrics import Metrics
from detproxy.reasons import Refusal, Refused
from detproxy.routing.backend import Backend
from detproxy.routing.budget import RetryBudget
from detproxy.routing.monitor import Monitor
from detproxy.routing.needs import Needs, Strictness
from detproxy.routing.placement import Placement
from detproxy.routing.queue import Ticket
from detproxy.routing.replica import Replica
from detproxy.routing.transport import Call, TransportError
from detproxy.routing.visit import Visit
from detproxy.tasks import Tasks

# Not 503 or 429, which are overload. 424 is TGI's failed generation.
_FAILURES = (424, 500, 502, 504)


class Dispatcher:
    def __init__(
        self, backend: Backend, monitor: Monitor, strict: Strict, metrics: Metrics, tasks: Tasks
    ) -> None:
        self.backend = backend
        self.monitor = monitor
        self.placement = Placement(backend, strict, metrics)
        self.budget = RetryBudget(lambda: sum(r.outstanding for r in backend.replicas))
        monitor.on_news = self.placement.queue.review
        self._tasks = tasks
        self._retries = metrics.retries.labels(backend.name)

    @asynccontextmanager
    async def exchange(
        self, call: Call, needs: Needs, avoided: Replica | None = None
    ) -> AsyncIterator[Visit]:
        """Holds a replica from the request to the end of its reply, or raises `Refused`."""
        ticket, resent, tries = Ticket(), False, len(self.backend.replicas)
        with ExitStack() as held:
            held.callback(self.placement.note_wait, ticket)
            while True:
                replica = await self.placement.place(needs, ticket, avoided)
                with closing(self._visit(replica, needs)) as visit:
                    try:
                        await visit.begin(call)
                    except TransportError as error:
                        if error.sent:
                            retry = needs.repeatable and not (resent or error.silent)
                            retry = retry and held.enter_context(self.budget.attempt())
                            resent = True
                        else:  # it loads no engine, so it needs no budget
                            self.monitor.unreachable(replica, error)
                            tries -= 1
                            retry = tries > 0 and any(r.up for r in self.backend.replicas)
                        if not retry:
                            raise _refusal(error) from None
                        self._retries.inc()
                        avoided = replica
                        continue
                    if _queues(replica, needs):
                        if await visit.turned_away(needs.stream):
                            self.placement.sent_back(replica)
                            needs.on_solo(False)
                            continue
                        replica.room += 1
                        self.placement.queue.advance()
                    held.close()
                    yield visit
                    return

    def _visit(self, replica: Replica, needs: Needs) -> Visit:
        def on_end(visit: Visit) -> None:
            if visit.status in (429, 503):
                replica.overloaded = monotonic()
            telling = not visit.error.ours if visit.error else visit.status
            if needs.repeatable and telling:
                self.monitor.observe(replica, failed=bool(visit.error) or visit.status in _FAILURES)
            if needs.strictness is not Strictness.EXEMPT:
                replica.leave()
                if replica.strict:
                    self.placement.give_way(replica)
                    self.placement.queue.advance()

        if solo := replica.solo and _queues(replica, needs):
            needs.on_solo(True)
        return Visit(replica, self._tasks, on_end, solo=solo)


def _queues(replica: Replica, needs: Needs) -> bool:
    return replica.strict and needs.strictness is not Strictness.EXEMPT


def _refusal(error: TransportError) -> Refused:
    reason = Refusal.ENGINE_SILENT if error.silent else Refusal.UNREACHABLE
    return Refused(reason, f"Cause: {error}.")
