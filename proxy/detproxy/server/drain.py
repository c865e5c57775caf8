"""Finishing the work in hand, up to a deadline."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from detproxy import logs
from detproxy.pinning.flights import Flights
from detproxy.server.gateway import Gateway

_POLL = 0.02
_LAST_WORDS = 0.25  # for the error events of flights that were stopped


class Drain:
    """Requests are still served meanwhile: load balancers take a moment to learn of it."""

    def __init__(self, gateway: Gateway, flights: Flights, limit: float) -> None:
        self._gateway = gateway
        self._flights = flights
        self._limit = limit
        self._deadline: float | None = None

    @property
    def begun(self) -> bool:
        return self._deadline is not None

    async def run(self, settle: float = 0) -> int:
        """Waits for all that begins within `settle` seconds. Returns how many requests were cut."""
        loop, gateway = asyncio.get_running_loop(), self._gateway
        if self._deadline is None:
            self._deadline = loop.time() + self._limit
            gateway.close()
            logs.info("draining", requests=len(gateway.callers))
        await asyncio.sleep(min(settle, self._deadline - loop.time()))
        callers, flights = set(gateway.callers), set(self._flights.running)

        def finished() -> bool:
            return callers.isdisjoint(gateway.callers) and flights.isdisjoint(self._flights.running)

        if await _until(finished, self._deadline):
            return 0
        cut = len(gateway.callers)
        logs.warning("the drain's deadline has passed", requests=cut)
        await self._flights.stop()
        await _until(lambda: not gateway.callers, loop.time() + _LAST_WORDS)
        for caller in list(gateway.callers):
            caller.abort()
        return cut


async def _until(condition: Callable[[], bool], deadline: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            while not condition():  # an event would cost every request something
                await asyncio.sleep(_POLL)
    return condition()
