"""The default store: one file, which the processes of one host can share."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection as Db

from detproxy.stores.contract import Lease, Store, StoreError, Usage
from detproxy.stores.sqlite_file import Connection, prepare

_SHRINK_STEP = 2**22


class SqliteStore(Store):
    def __init__(self, path: Path, limit: int | None) -> None:
        self.name = f"sqlite:///{path}"
        self._path = path
        self._limit = limit or 0
        # A lookup never waits behind a write.
        self._reader, self._writer = Connection(path), Connection(path)
        self._used: dict[str, int] = {}  # written in batches, and before any eviction
        self._evictions = 0

    async def open(self, *, create: bool = True) -> None:
        await asyncio.to_thread(prepare, self._path, create)

    async def close(self) -> None:
        if used := self._take_used():
            with suppress(StoreError):
                await self._writer.write(lambda db: _mark_used(db, used))
        await self._reader.close()
        await self._writer.close()

    async def get(self, key: str) -> bytes | None:
        record = await self._reader.run(lambda db: _record(db, key))
        if record is not None and self._limit:
            self._used[key] = _now()
        return record

    async def lease(self, key: str, holder: str, seconds: float) -> bytes | Lease:
        def take(db: Db) -> bytes | Lease:
            if (record := _record(db, key)) is not None:
                return record
            if not (lease := _lease(db, key)).holder:
                lease = Lease(holder, lease.failed)
                db.execute("REPLACE INTO leases VALUES (?, ?, ?, ?)", (key, *lease, _now(seconds)))
            return lease

        return await self._writer.write(take)

    async def renew(self, key: str, holder: str, seconds: float) -> bool:
        def extend(db: Db) -> bool:
            change = "UPDATE leases SET expires = ? WHERE key = ? AND holder = ? AND expires > ?"
            return db.execute(change, (_now(seconds), key, holder, _now())).rowcount > 0

        return await self._writer.write(extend)

    async def release(self, key: str, holder: str, *, failed: bool = False) -> None:
        change = """UPDATE leases SET holder = '', failed = CASE WHEN ? THEN holder ELSE failed END
            WHERE key = ? AND holder = ?"""
        await self._writer.write(lambda db: db.execute(change, (failed, key, holder)).rowcount)

    async def commit(self, key: str, holder: str, record: bytes, ttl: float | None) -> bytes | None:
        used = self._take_used()

        def insert(db: Db) -> bytes | None:
            _mark_used(db, used)
            standing = _record(db, key)
            if standing is not None or _lease(db, key).holder != holder:
                return standing
            if self._limit and len(record) > self._limit:
                return None
            db.execute("DELETE FROM leases WHERE key = ?", (key,))
            self._insert(db, key, record, ttl)
            return record

        return await self._writer.write(insert, durable=True)

    async def discard(self, key: str, record: bytes) -> None:
        change = "DELETE FROM pins WHERE key = ? AND CAST(record AS BLOB) = ?"
        await self._writer.write(lambda db: db.execute(change, (key, record)).rowcount)

    async def usage(self) -> Usage:
        used = self._take_used()

        def tidy(db: Db) -> int:
            _mark_used(db, used)
            db.execute("DELETE FROM leases WHERE expires <= ?", (_now(),))
            _drop_expired(db)
            return _size(db)

        return Usage(await self._writer.write(tidy), self._limit, self._evictions)

    def _insert(self, db: Db, key: str, record: bytes, ttl: float | None) -> None:
        db.execute("DELETE FROM pins WHERE key = ?", (key,))  # one that has expired
        if self._limit:
            self._make_room(db, len(record))
        expires = _now(ttl) if ttl else None
        db.execute("INSERT INTO pins VALUES (?, ?, ?, ?)", (key, _now(), expires, record))

    def _make_room(self, db: Db, needed: int) -> None:
        oldest = "DELETE FROM pins WHERE rowid = (SELECT rowid FROM pins ORDER BY used LIMIT 1)"
        # Under a limit that was lowered the file shrinks by steps, so that no commit takes long.
        target = max(self._limit, _size(db) - _SHRINK_STEP) - needed
        while _size(db) > target:
            if not _drop_expired(db):
                if not db.execute(oldest).rowcount:
                    return
                self._evictions += 1

    def _take_used(self) -> dict[str, int]:
        used, self._used = self._used, {}
        return used


def _now(plus: float = 0) -> int:
    return int((time.time() + plus) * 1_000_000)


def _record(db: Db, key: str) -> bytes | None:
    query = """SELECT CAST(record AS BLOB) FROM pins
        WHERE key = ? AND (expires IS NULL OR expires > ?)"""
    row = db.execute(query, (key, _now())).fetchone()
    return row[0] or b"" if row else None


def _lease(db: Db, key: str) -> Lease:
    query = "SELECT holder, failed FROM leases WHERE key = ? AND expires > ?"
    return Lease(*db.execute(query, (key, _now())).fetchone() or ("", ""))


def _size(db: Db) -> int:
    return int(db.execute("SELECT size FROM totals").fetchone()[0])


def _mark_used(db: Db, used: dict[str, int]) -> None:
    db.executemany("UPDATE pins SET used = ? WHERE key = ?", [(t, key) for key, t in used.items()])


def _drop_expired(db: Db) -> int:
    some = "DELETE FROM pins WHERE rowid IN (SELECT rowid FROM pins WHERE expires <= ? LIMIT 1000)"
    return db.execute(some, (_now(),)).rowcount
