"""A mapping that is bounded in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Lru(Generic[K, V]):
    """Forgets its least recently used entries to keep their stated sizes within `limit`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self.size = 0

    def __len__(self) -> int:
        return len(self._entries)

    def keys(self) -> list[K]:
        return list(self._entries)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: K, value: V, size: int) -> int:
        """Returns how many entries made room. A value larger than the limit is not kept."""
        self.remove(key)
        if size > self._limit:
            return 0
        self._entries[key] = value, size
        self.size += size
        evicted = 0
        while self.size > self._limit:
            self.remove(next(iter(self._entries)))
            evicted += 1
        return evicted

    def remove(self, key: K) -> None:
        if entry := self._entries.pop(key, None):
            self.size -= entry[1]

    def clear(self) -> None:
        self._entries.clear()
        self.size = 0
