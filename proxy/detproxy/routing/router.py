"""The backends of one proxy."""

from collections.abc import Callable

from detproxy.config import Settings
from detproxy.engines import ENGINES
from detproxy.metrics import Metrics
from detproxy.routing.backend import Backend
from detproxy.routing.dispatch import Dispatcher
from detproxy.routing.http import HttpTransport
from detproxy.routing.monitor import Monitor
from detproxy.routing.survey import Surveyor
from detproxy.tasks import Tasks


class Router:
    def __init__(self, settings: Settings, metrics: Metrics, tasks: Tasks) -> None:
        self._transport = HttpTransport(settings.timeouts)
        self._interval = settings.probe_interval
        self._tasks = tasks
        backend = Backend(settings, metrics)
        surveyor = Surveyor(self._transport, ENGINES.get(settings.engine), settings.probe_key())
        monitor = Monitor(backend, surveyor, metrics, tasks)
        self.dispatchers = [Dispatcher(backend, monitor, self._transport, metrics)]

    @property
    def backends(self) -> list[Backend]:
        return [dispatcher.backend for dispatcher in self.dispatchers]

    def on_change(self, callback: Callable[[], None]) -> None:
        """Calls back whenever the same request might get another key."""
        for backend in self.backends:
            backend.on_change = callback

    def choose(self, model: object) -> Dispatcher:
        return self.dispatchers[0]

    async def start(self) -> None:
        """Returns when the first probes have been tried."""
        for dispatcher in self.dispatchers:
            await dispatcher.monitor.sweep()
            self._tasks.spawn(dispatcher.monitor.watch(self._interval))

    async def close(self) -> None:
        await self._transport.close()
