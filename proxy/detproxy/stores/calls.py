"""Calls to a store on a request's way: limited in number and in time, and counted."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from detproxy import logs
from detproxy.metrics import Metrics
from detproxy.stores.contract import StoreError
from detproxy.tasks import Tasks

T = TypeVar("T")

_AT_ONCE = 32
_STEPS = 5  # the limit is waited out in steps, so that a stall of this process costs only one
_RECOVERY = 3  # seconds without a failure: a full store fails writes between reads that succeed


class StoreCalls:
    def __init__(self, name: str, timeout: float, metrics: Metrics, tasks: Tasks) -> None:
        self.up = True
        self._name = name
        self._timeout = timeout
        self._metrics = metrics
        self._tasks = tasks
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._answered = 0
        self._failed = 0.0
        metrics.store_up.set_function(lambda: self.up)

    async def make(self, operation: str, call: Callable[[], Awaitable[T]]) -> T:
        """Raises `StoreError`. A call that is given up on may still be applied."""
        started = monotonic()
        try:
            result = await self._within_limit(call)
        except StoreError as error:
            self._metrics.store_errors.labels(operation).inc()
            if self.up:
                logs.warning("the store failed", store=self._name, why=str(error))
            self.up, self._failed = False, monotonic()
            raise
        self._metrics.store_durations.labels(operation).observe(monotonic() - started)
        if not self.up and started > self._failed + _RECOVERY:
            logs.info("the store answers again", store=self._name)
            self.up = True
        return result

    async def _within_limit(self, call: Callable[[], Awaitable[T]]) -> T:
        sent = False

        async def in_turn() -> T:
            nonlocal sent
            async with self._slots:
                sent = True
                result = await call()
            self._answered += 1
            return result

        task, steps = self._tasks.spawn(in_turn()), _STEPS
        try:
            while steps and not task.done():
                answered = self._answered
                await asyncio.wait([task], timeout=self._timeout / _STEPS)
                # A wait in a line that moves is our own load, and no fault of the store.
                steps -= sent or answered == self._answered
        except asyncio.CancelledError:
            if sent:  # or the release of a lease could overtake its taking
                await asyncio.wait([task], timeout=self._timeout)
            raise
        finally:
            # One that was sent runs on, so that the client library sees how it ends.
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
            if not sent:
                task.cancel()
        if not task.done():
            raise StoreError(f"no answer in {self._timeout:g} s")
        return task.result()
