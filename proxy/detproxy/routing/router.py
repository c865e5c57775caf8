"""The backends of one proxy."""

from collections.abc import Callable

from detproxy.config import BackendSettings, Settings
from detproxy.engines import ENGINES
from detproxy.metrics import Metrics
from detproxy.routing.backend import Backend
from detproxy.routing.dispatch import Dispatcher
from detproxy.routing.members import Members
from detproxy.routing.monitor import Monitor
from detproxy.routing.survey import Surveyor
from detproxy.routing.transports import Transports
from detproxy.tasks import Tasks, together


class Router:
    def __init__(self, settings: Settings, metrics: Metrics, tasks: Tasks) -> None:
        self._settings = settings
        self._metrics = metrics
        self._tasks = tasks
        self._transports: list[Transports] = []
        self.dispatchers = [self._build(backend) for backend in settings.all_backends]
        self.backends = [dispatcher.backend for dispatcher in self.dispatchers]

    def on_change(self, callback: Callable[[], None]) -> None:
        """Calls back whenever the same request might get another key."""
        for backend in self.backends:
            backend.on_change = callback

    def choose(self, model: object) -> Dispatcher:
        """The backend that is given this name, or else one that lists it, or else the first."""
        if len(self.dispatchers) > 1 and isinstance(model, str):
            for dispatcher in self.dispatchers:
                if model in dispatcher.backend.given_models:
                    return dispatcher
            for dispatcher in self.dispatchers:
                if dispatcher.backend.lists(model):
                    return dispatcher
        return self.dispatchers[0]

    async def start(self) -> None:
        """Returns when the first probes have been tried."""
        await together(dispatcher.monitor.sweep() for dispatcher in self.dispatchers)
        for dispatcher in self.dispatchers:
            self._tasks.spawn(dispatcher.monitor.watch())

    async def close(self) -> None:
        for transports in self._transports:
            await transports.aclose()

    def _build(self, settings: BackendSettings) -> Dispatcher:
        metrics, tasks = self._metrics, self._tasks
        transports = Transports(settings, self._settings.timeouts)
        self._transports.append(transports)
        backend = Backend(settings, metrics)
        members = Members(settings, transports, metrics)
        surveyor = Surveyor(ENGINES.get(settings.engine), settings.probe_key())
        monitor = Monitor(backend, members, surveyor, self._settings.probe_interval, tasks)
        return Dispatcher(backend, monitor, settings.strict, metrics, tasks)
