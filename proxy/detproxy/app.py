"""Builds and closes a whole proxy, for `serve`, the demo and tests alike."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from detproxy import __version__, logs
from detproxy.config import Settings
from detproxy.metrics import Metrics
from detproxy.pinning.flights import Flights
from detproxy.pinning.planner import Planner
from detproxy.routing.router import Router
from detproxy.server.admin import admin_app
from detproxy.server.gateway import Gateway
from detproxy.server.ports import listening
from detproxy.stores import store_at
from detproxy.stores.pins import Pins
from detproxy.tasks import Tasks

_LAST_WORDS = 0.1  # seconds that handlers get, twice, once the proxy is closing
_IDLE_CALLER = 75  # longer than load balancers keep an idle connection
_HEADER_SIZE = 2**16  # aiohttp's 8 KiB is too little for some tokens


@dataclass
class Proxy:
    router: Router
    url: str = ""
    admin_url: str = ""

    def unready(self) -> str | None:
        """Why the proxy should get no traffic. An outage after the start is no reason."""
        if not self.url:
            return "starting"
        for backend in self.router.backends:
            if not backend.identified:
                problems = {replica.problem for replica in backend.replicas}
                return f"the engine is not identified: {'; '.join(sorted(problems))}"
        return None


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Proxy]:
    """Raises `SettingsError` or `StoreError` if it cannot start."""
    async with AsyncExitStack() as stack:
        metrics, tasks = Metrics(), Tasks()
        store = store_at(settings.store, settings.limits.store)
        stack.push_async_callback(store.close)
        await store.open()
        router = Router(settings, metrics, tasks)
        stack.push_async_callback(router.close)
        stack.push_async_callback(tasks.close)  # before the store closes: flights release leases

        pins = Pins(store, settings, metrics, tasks)
        flights = Flights(pins, settings.limits, metrics, tasks)
        gateway = Gateway(Planner(router, settings), pins, flights, settings, metrics)
        proxy = Proxy(router)

        admin = web.AppRunner(
            admin_app(metrics, proxy.unready), access_log=None, shutdown_timeout=_LAST_WORDS
        )
        proxy.admin_url = await stack.enter_async_context(listening(admin, settings.admin, "admin"))
        tasks.spawn(pins.watch())
        await router.start()
        server = web.Server(
            gateway.handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            keepalive_timeout=_IDLE_CALLER,
            max_line_size=_HEADER_SIZE,
            max_field_size=_HEADER_SIZE,
        )
        main = web.ServerRunner(server, shutdown_timeout=_LAST_WORDS)
        proxy.url = await stack.enter_async_context(listening(main, settings.listen, "listen"))
        logs.info(
            "serving", url=proxy.url, admin=proxy.admin_url, store=store.name, version=__version__
        )
        yield proxy
