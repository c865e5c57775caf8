"""Background work ends with its owner."""

import asyncio
from contextlib import suppress

from detproxy.tasks import Tasks


async def test_closing_ends_a_task_whose_timeout_has_just_fired():
    tasks = Tasks()

    async def watch():
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        await asyncio.Event().wait()

    task = tasks.spawn(watch())
    while not task.cancelling():
        await asyncio.sleep(0)
    async with asyncio.timeout(5):
        await tasks.close()

    assert task.cancelled()
