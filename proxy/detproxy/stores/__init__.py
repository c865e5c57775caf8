"""Where pins are kept."""

from pathlib import Path

from detproxy.stores.contract import Store
from detproxy.stores.memory import MemoryStore
from detproxy.stores.sqlite import SqliteStore


def store_at(url: str, limit: int | None = None) -> Store:
    """The store that a URL names, not yet opened. Without a limit it evicts nothing."""
    if url == "memory://":
        return MemoryStore(limit)
    return SqliteStore(Path(url.removeprefix("sqlite:///")).expanduser(), limit)
