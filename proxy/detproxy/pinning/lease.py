"""One generation for each key among all instances that share a store."""

import asyncio
import itertools
import secrets
from collections.abc import Callable
from weakref import WeakValueDictionary

from detproxy.answers.pin import NewerRecord, Pin
from detproxy.reasons import Unpinned
from detproxy.stores.contract import StoreError
from detproxy.stores.pins import Pins
from detproxy.stores.tier import Held
from detproxy.tasks import Tasks

_FIRST_POLL, _SLOWEST_POLL = 0.005, 0.1


class Holders:
    """The names under which this instance takes leases."""

    def __init__(self) -> None:
        self._instance = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._claims: WeakValueDictionary[str, Claim] = WeakValueDictionary()

    def name(self, claim: "Claim") -> str:
        holder = f"{self._instance}-{next(self._numbers)}"
        self._claims[holder] = claim
        return holder

    def abandoned(self, holder: str) -> bool:
        """A store that thaws applies calls that we gave up on, and in any order."""
        claim = self._claims.get(holder)
        return holder.startswith(self._instance) and (claim is None or claim.over)


class Claim:
    """One flight's dealings with its key's lease. `release` must follow, whatever happened."""

    def __init__(self, pins: Pins, key: str, holders: Holders, tasks: Tasks) -> None:
        self._pins = pins
        self._key = key
        self._tasks = tasks
        self._holders = holders
        self._holder = holders.name(self)
        self._renewal: asyncio.Task[None] | None = None
        self._maybe_held = False
        self.waited = False
        self.over = False

    async def acquire(self, on_lost: Callable[[], None]) -> Held | Unpinned | None:
        """Waits for the pin or the lease (None), or else says why neither is to be had."""
        pause, failed_before = _FIRST_POLL, None
        while True:
            self._maybe_held = True  # a call that is cancelled or times out may still be applied
            try:
                found = await self._pins.lease(self._key, self._holder)
            except StoreError:
                return Unpinned.STORE_UNAVAILABLE
            except NewerRecord:
                return Unpinned.NEWER_FORMAT
            if isinstance(found, Held):
                self._maybe_held = False
                return found
            if found.holder == self._holder:
                self._renewal = self._tasks.spawn(self._renew(on_lost))
                return None
            self._maybe_held = False
            if self._holders.abandoned(found.holder):
                await self._pins.release(self._key, found.holder, failed=False)
            # A holder that was killed leaves no mark, and its successor is worth waiting for. After
            # one that failed, waiting on would put everyone in single file.
            if self.waited and found.failed not in (failed_before, ""):
                return Unpinned.CONTENDED
            self.waited, failed_before = True, found.failed
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _SLOWEST_POLL)

    async def commit(self, pin: Pin) -> Held | Unpinned:
        """The pin that stands, which may be another generation's."""
        try:
            held = await self._pins.commit(pin, self._holder)
        except StoreError:
            return Unpinned.STORE_UNAVAILABLE
        except NewerRecord:
            return Unpinned.NEWER_FORMAT
        if held and held.pin == pin:
            self._maybe_held = False
        return held or Unpinned.LEASE_LOST

    async def release(self, *, failed: bool) -> None:
        if self._renewal:
            self._renewal.cancel()
            self._renewal = None  # its traceback leads back here, and would keep the flight
        if self._maybe_held:
            await self._pins.release(self._key, self._holder, failed=failed)
        self._maybe_held, self.over = False, True

    async def _renew(self, on_lost: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(self._pins.lease_seconds / 4)
            if not await self._pins.renew(self._key, self._holder):
                return on_lost()
