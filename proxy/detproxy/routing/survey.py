"""Asking a replica what it is and whether it is well."""

import asyncio
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from detproxy.dialects.answer import Reply
from detproxy.dialects.documents import Json, parse_answer
from detproxy.engines import DETECTED
from detproxy.engines.base import Description, Engine
from detproxy.routing.transport import Call, Transport, TransportError, bearer

_TIMEOUT = 3
_PAGE_LIMIT = 2**22
_NOT_READY = (502, 503, 504)
_TELLING_PAGES = tuple(dict.fromkeys(p for e in DETECTED for p in e.probes + e.build_probes))


@dataclass(frozen=True)
class Finding:
    up: bool
    engine: Engine | None = None
    description: Description | None = None
    problem: str = ""  # why it is not up, or not described
    warning: str = ""  # that it is not the engine that it was named as


class Surveyor:
    def __init__(self, named: Engine | None, api_key: str | None) -> None:
        self._named = named
        self._headers = bearer(api_key)

    async def survey(self, transport: Transport, known: Engine | None = None) -> Finding:
        """`known` is the engine found there last time, which saves asking for other pages."""
        paths = known.probes + known.build_probes if known else _TELLING_PAGES
        found = await self._identify(transport, known, paths, _TIMEOUT)
        if not (found.up and found.engine and (path := found.engine.health)):
            return found
        try:
            status = (await self._fetch(transport, [path], _TIMEOUT))[path].status
        except TransportError as error:
            return replace(found, up=False, problem=f"{path}: {error}")
        return found if status < 500 else replace(found, up=False, problem=f"{path} gives {status}")

    async def identify(self, transport: Transport, known: Engine | None, timeout: float) -> Finding:
        """With no more pages than the identity needs."""
        paths = known.probes if known else _TELLING_PAGES
        return await self._identify(transport, known, paths, timeout)

    async def _identify(
        self, transport: Transport, known: Engine | None, paths: Iterable[str], timeout: float
    ) -> Finding:
        try:
            replies = await self._fetch(transport, paths, timeout)
        except TransportError as error:
            return Finding(up=False, problem=str(error))
        pages = _pages(replies)
        detected = next((engine for engine in DETECTED if engine.recognises(pages)), None)
        engine, warning = self._named or detected, ""
        if known and engine is not known:
            return await self.identify(transport, None, timeout)
        if engine and detected and not engine.recognises(pages):
            warning = f"engine is set to {engine.name}, but it answers as {detected.name}"
        if description := _describe(engine, pages):
            return Finding(True, engine, description, warning=warning)
        up = not any(reply.status in _NOT_READY for reply in replies.values())
        return Finding(up, engine, None, warning or _undescribed(engine, replies), warning)

    async def _fetch(
        self, transport: Transport, paths: Iterable[str], timeout: float
    ) -> dict[str, Reply]:
        replies = {}
        try:
            async with asyncio.timeout(timeout):
                for path in paths:
                    response = await transport.send(Call("GET", path, self._headers))
                    with closing(response):
                        body = await response.read_all(_PAGE_LIMIT)
                    replies[path] = Reply(response.status, (), body)
        except TimeoutError:
            raise TransportError(f"no answer in {timeout:g} s", silent=True) from None
        return replies


def _pages(replies: dict[str, Reply]) -> dict[str, Json]:
    pages = {}
    for path, reply in replies.items():
        with suppress(ValueError, RecursionError):
            if reply.status == 200 and isinstance(page := parse_answer(reply.body), dict):
                pages[path] = page
    return pages


def _describe(engine: Engine | None, pages: dict[str, Json]) -> Description | None:
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        return engine.describe(pages) if engine else None
    return None


def _undescribed(engine: Engine | None, replies: dict[str, Reply]) -> str:
    statuses = {path: replies[path].status for path in (engine.probes if engine else replies)}
    for path, status in statuses.items():
        if status in (401, 403):
            return f"{path} gives {status}: set api_key, or both engine and revision"
        if status in _NOT_READY:
            return f"{path} gives {status}: it may still be loading"
    if engine:
        return f"{' and '.join(statuses)} name no model as {engine.name} would: set revision"
    return "no known engine answers there: set engine, to openai for any compatible server"
