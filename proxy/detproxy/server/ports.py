"""Listening."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from detproxy.config import Address, SettingsError

_BACKLOG = 2048


@asynccontextmanager
async def listening(runner: web.BaseRunner, address: Address, name: str) -> AsyncIterator[str]:
    """Yields the port's URL. `name` is the setting that an operator would change."""
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *address, backlog=_BACKLOG).start()
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise SettingsError(f"{name}: cannot listen on {address}: {why}") from None
        yield f"http://{Address(*runner.addresses[0][:2])}"
    finally:
        await runner.cleanup()
