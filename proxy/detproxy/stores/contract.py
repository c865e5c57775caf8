"""What every store promises. Records are opaque here, and each call is atomic for each key."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple

BATCH = 100  # records that a scan holds at once


class StoreError(Exception):
    """The store failed. Its text is for the operator, and holds no password."""


class NoSuchStore(StoreError):
    pass


class Lease(NamedTuple):
    holder: str
    failed: str = ""  # the last holder whose generation ended unpinned


class Stored(NamedTuple):
    key: str
    record: bytes
    ttl: float | None  # seconds that it has left


class Usage(NamedTuple):
    size: int  # bytes
    limit: int  # or 0
    evictions: int  # since some fixed moment


class Store(ABC):
    name: str  # its URL, without credentials
    timeout: float = 2  # for one call on a request's way

    @abstractmethod
    async def open(self, *, create: bool = True) -> None:
        """Fails only on what waiting will not mend."""

    @abstractmethod
    async def close(self) -> None: ...

    def shard(self, key: str) -> str:
        """A call fails as a whole, so only the keys of one shard should share it."""
        return ""

    @abstractmethod
    async def look_up(self, keys: Sequence[str]) -> list[bytes | None]:
        """Each key's record, which this call counts as used."""

    async def get(self, key: str) -> bytes | None:
        (record,) = await self.look_up([key])
        return record

    @abstractmethod
    async def lease(self, key: str, holder: str, seconds: float) -> bytes | Lease:
        """The record if there is one. Otherwise the lease, which is `holder`'s if it was free."""

    @abstractmethod
    async def renew(self, keys: Mapping[str, str], seconds: float) -> set[str]:
        """Extends each holder's lease on its key. Returns the holders who no longer have theirs."""

    @abstractmethod
    async def release(self, key: str, holder: str, *, failed: bool = False) -> None:
        """Frees a lease that `holder` still has. `failed` tells those who wait for it."""

    @abstractmethod
    async def commit(self, key: str, holder: str, record: bytes, ttl: float | None) -> bytes | None:
        """Stores the record if there is none and `holder` has the lease, which it then frees.

        Returns the record that stands, so a repeat of the call is harmless.
        """

    @abstractmethod
    async def discard(self, key: str, record: bytes) -> None:
        """Removes the key's record if it is still this one."""

    @abstractmethod
    def scan(self) -> AsyncIterator[list[Stored]]:
        """Every record that stands from the scan's start to its end, in batches."""

    @abstractmethod
    async def fetch(self, keys: Sequence[str]) -> list[Stored]:
        """Those of the keys that have a record."""

    @abstractmethod
    async def add(self, records: Sequence[Stored]) -> list[bytes | None]:
        """Stores each record whose key has none. Returns what stood there before."""

    @abstractmethod
    async def drop_leases(self, keys: Sequence[str] | None) -> None:
        """Of these keys, or of all. A purge does this first, so that no flight can undo it."""

    @abstractmethod
    async def remove(self, keys: Sequence[str]) -> int:
        """Returns how many of the keys had a record."""

    @abstractmethod
    async def usage(self) -> Usage:
        """A proxy asks every few seconds, so a store also tidies up here."""

    async def warnings(self) -> list[str]:
        """The ways in which this store, as it is set up, can lose pins."""
        return []
