"""A stall opens hundreds of connections, which redis-py would keep for good."""

import asyncio
from collections.abc import Awaitable
from time import monotonic
from typing import TypeVar

from redis.asyncio import Redis, RedisCluster

T = TypeVar("T")

_SPARE = 5  # seconds for which half of the connections must go unused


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
        async with self._closing:
            self._opened = self._in_use
            if isinstance(self._client, Redis):
                await self._client.connection_pool.disconnect(inuse_connections=False)
            else:
                for node in self._client.get_nodes():
                    await node.disconnect_free_connections()
