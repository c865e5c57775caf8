"""Getting a request to a replica, with one more try where that is safe."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass

from detproxy.engines.base import Description
from detproxy.metrics import Metrics
from detproxy.reasons import Refusal, Refused
from detproxy.routing.backend import Backend
from detproxy.routing.monitor import Monitor
from detproxy.routing.replica import Replica
from detproxy.routing.transport import Call, Response, Transport, TransportError


@dataclass(frozen=True, slots=True)
class Needs:
    """What a request asks of the replica that gets it."""

    accepts: Callable[[Replica], bool] = lambda _: True
    # A generation changes nothing in the engine, so it may be sent again although it is a POST.
    repeatable: bool = False


@dataclass(frozen=True, slots=True)
class Exchange:
    replica: Replica
    description: Description | None  # from before the request: a probe may replace it meanwhile
    response: Response


class Dispatcher:
    def __init__(
        self, backend: Backend, monitor: Monitor, transport: Transport, metrics: Metrics
    ) -> None:
        self.backend = backend
        self.monitor = monitor
        self._transport = transport
        self._retries = metrics.retries.labels(backend.name)

    @asynccontextmanager
    async def exchange(self, call: Call, needs: Needs) -> AsyncIterator[Exchange]:
        """Holds a replica from the request to the end of its reply, or raises `Refused`."""
        failed: Replica | None = None
        while True:
            replica = self._choose(needs, failed)
            description = replica.description
            replica.outstanding += 1
            try:
                try:
                    response = await self._transport.send(replica.url, call)
                except TransportError as error:
                    if failed or (error.sent and (error.silent or not needs.repeatable)):
                        reason = Refusal.ENGINE_SILENT if error.silent else Refusal.UNREACHABLE
                        raise Refused(reason, f"Cause: {error}.") from None
                    failed = replica
                    self._retries.inc()
                    continue
                with closing(response):
                    yield Exchange(replica, description, response)
                return
            finally:
                replica.outstanding -= 1

    def _choose(self, needs: Needs, failed: Replica | None) -> Replica:
        fit = [replica for replica in self.backend.replicas if needs.accepts(replica)]
        if not fit:
            raise Refused(Refusal.NO_REPLICA)
        return min(fit, key=lambda r: (not r.up, r is failed, r.outstanding))
