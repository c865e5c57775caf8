"""Going through a store's pins, in flat memory, while proxies use it."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from detproxy.answers.pin import CorruptRecord, NewerRecord, Pin, decode
from detproxy.stores.contract import Store, Stored

_KEY_LENGTH = 64


@dataclass(frozen=True)
class Selection:
    """A pin is selected if it meets every condition that is set."""

    keys: tuple[str, ...] = ()  # or their beginnings
    model: str | None = None
    identity: str | None = None
    replica: str | None = None
    build: str | None = None
    since: float | None = None
    before: float | None = None

    @property
    def whole_keys(self) -> tuple[str, ...] | None:
        return self.keys if self.keys and {*map(len, self.keys)} == {_KEY_LENGTH} else None

    @property
    def by_key_alone(self) -> bool:
        return self == Selection(self.keys)

    def takes(self, pin: Pin) -> bool:
        made, identity = pin.provenance, pin.parts.identity
        # TGI's native requests name no model, but its identity begins with the name.
        names = (None, pin.model, identity, identity.rpartition("@")[0] or None)
        replica = self.replica and self.replica.rstrip("/")
        return (
            self.model in names
            and self.identity in (None, identity)
            and replica in (None, made.replica, made.replica.partition("://")[2])
            and self.build in (None, made.build)
            and (self.since is None or made.created >= self.since)
            and (self.before is None or made.created < self.before)
        )


@dataclass(frozen=True)
class Walk:
    store: Store
    selection: Selection
    on_read: Callable[[int], object]
    on_unreadable: Callable[[str, str], object]  # with the key, and why

    async def records(self) -> AsyncIterator[list[Stored]]:
        """Those that the keys select, read or not."""
        if keys := self.selection.whole_keys:
            yield await self.store.fetch(list(dict.fromkeys(keys)))
            return
        async for batch in self.store.scan():
            self.on_read(len(batch))
            yield [stored for stored in batch if stored.key.startswith(self.selection.keys or "")]

    async def batches(self) -> AsyncIterator[list[tuple[Stored, Pin]]]:
        async for batch in self.records():
            pins = [(stored, self._decoded(stored)) for stored in batch]
            yield [(stored, pin) for stored, pin in pins if pin and self.selection.takes(pin)]

    async def pins(self) -> AsyncIterator[Pin]:
        async for batch in self.batches():
            for _, pin in batch:
                yield pin

    def _decoded(self, stored: Stored) -> Pin | None:
        try:
            return decode(stored.key, stored.record)
        except (CorruptRecord, NewerRecord) as error:
            self.on_unreadable(stored.key, str(error))
            return None
