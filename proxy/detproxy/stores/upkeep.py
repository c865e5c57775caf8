"""Purging and copying pins."""

from collections import Counter
from collections.abc import AsyncIterator, Callable

from detproxy.answers.pin import CorruptRecord, NewerRecord, decode
from detproxy.stores.contract import Store, Stored
from detproxy.stores.selection import Walk


async def doomed(walk: Walk) -> AsyncIterator[list[str]]:
    """The keys that a purge would remove. Named by key, or with all others, damaged ones go too."""
    if walk.selection.by_key_alone:
        async for records in walk.records():
            yield [stored.key for stored in records]
    else:
        async for batch in walk.batches():
            yield [stored.key for stored, _ in batch]


async def purge(walk: Walk) -> int:
    # A flight that began before the purge has now either committed, so that the walk finds its
    # pin, or lost its lease. What a flight will pin is not known yet, so all leases go.
    await walk.store.drop_leases(walk.selection.whole_keys)
    return sum([await walk.store.remove(keys) async for keys in doomed(walk) if keys])


async def copy(walk: Walk, target: Store, on_conflict: Callable[[str], object]) -> Counter[str]:
    """Counts pins as copied, present or conflicts. It replaces none, so it can be run again."""
    counts = Counter(copied=0, present=0, conflicts=0)
    async for batch in walk.batches():
        if not (records := [stored for stored, _ in batch]):
            continue
        for stored, standing in zip(records, await target.add(records), strict=True):
            if standing is not None and _is_damaged(stored, standing):
                await target.discard(stored.key, standing)
                (standing,) = await target.add([stored])
            if standing in (None, stored.record):
                counts["copied" if standing is None else "present"] += 1
            else:
                counts["conflicts"] += 1
                on_conflict(stored.key)
    return counts


def _is_damaged(stored: Stored, standing: bytes) -> bool:
    try:
        return standing != stored.record and not decode(stored.key, standing)
    except CorruptRecord:
        return True
    except NewerRecord:
        return False
