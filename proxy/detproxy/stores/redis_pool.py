"""A stall opens hundreds of connections, which redis-py would keep for good."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from time import monotonic
from typing import TypeVar

from redis.asyncio import Redis, RedisCluster

T = TypeVar("T")

_SPARE = 5  # seconds for which half of the connections must go unused
_GOODBYE = 0.05  # every call waits for it, and a silent peer never answers TLS's


class Connections:
    def __init__(self, client: Redis | RedisCluster) -> None:
        self._client = client
        self._in_use = self._opened = 0
        self._needed = monotonic()
        self._closing = asyncio.Lock()

    async def use(self, command: Awaitable[T]) -> T:
        self._in_use += 1
        self._opened = max(self._opened, self._in_use)
        if 2 * self._in_use > self._opened:
            self._needed = monotonic()
        try:
            async with self._closing:  # or the pool could hand out one that it is closing
                pass
            return await command
        finally:
            self._in_use -= 1

    async def trim(self) -> None:
        if monotonic() - self._needed > _SPARE:
            await self.close_idle()

    async def close_idle(self) -> None:
        if isinstance(self._client, RedisCluster):
            return  # its client uses its connections in turn, and would open each again
        async with self._closing:
            self._opened = self._in_use
            with suppress(TimeoutError):
                async with asyncio.timeout(_GOODBYE):
                    await self._client.connection_pool.disconnect(inuse_connections=False)
