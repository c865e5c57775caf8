"""What every store promises. Records are opaque here, and each call is atomic."""

from abc import ABC, abstractmethod
from typing import NamedTuple


class StoreError(Exception):
    """The store failed. Its text is for the operator, and holds no password."""


class NoSuchStore(StoreError):
    pass


class Lease(NamedTuple):
    holder: str
    failed: str = ""  # the last holder whose generation ended unpinned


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

    @abstractmethod
    async def get(self, key: str) -> bytes | None:
        """The record, which this call counts as used."""

    @abstractmethod
    async def lease(self, key: str, holder: str, seconds: float) -> bytes | Lease:
        """The record if there is one. Otherwise the lease, which is `holder`'s if it was free."""

    @abstractmethod
    async def renew(self, key: str, holder: str, seconds: float) -> bool:
        """Extends a lease that `holder` still has."""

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
    async def usage(self) -> Usage: ...

    async def warnings(self) -> list[str]:
        """The ways in which this store, as it is set up, can lose pins."""
        return []
