"""`/v1/models` of a proxy with several backends."""

import asyncio
from contextlib import suppress

from detproxy.answers import cache_status
from detproxy.dialects.answer import Reply
from detproxy.dialects.documents import Json, parse_answer, serialise
from detproxy.engines.base import listed_models
from detproxy.reasons import Bypass, Outcome, Refused
from detproxy.routing.dispatch import Dispatcher
from detproxy.routing.needs import Needs, Strictness
from detproxy.routing.transport import Call, TransportError, end_to_end
from detproxy.server.recipient import Recipient, reply_headers
from detproxy.tasks import together

PATH = "/v1/models"
_LIMIT = 2**22
_TIMEOUT = 3


async def list_models(caller: Recipient, call: Call, dispatchers: list[Dispatcher]) -> None:
    """Each engine is asked with the caller's credentials, and one that refuses them is left out."""
    call = call._replace(headers=end_to_end(call.headers, "accept-encoding"))
    replies = await together(_ask(dispatcher, call) for dispatcher in dispatchers)
    models: dict[str, Json] = {}
    admitted = [
        (d, r) for d, r in zip(dispatchers, replies, strict=True) if r.status not in (401, 403)
    ]
    for dispatcher, reply in admitted:
        for model in _listed(reply) or _known(dispatcher):
            models.setdefault(str(model.get("id")), model)
        for name in dispatcher.backend.aliases:
            models.setdefault(name, _entry(name))
    body = serialise({"object": "list", "data": list(models.values())})
    reply = Reply(200, (("Content-Type", "application/json"),), body) if admitted else replies[0]
    await caller.send(reply, reply_headers(reply, cache_status.bypass(Bypass.ROUTE)))
    caller.count_as(Outcome.BYPASS, Bypass.ROUTE)


async def _ask(dispatcher: Dispatcher, call: Call) -> Reply:
    with suppress(Refused, TimeoutError, TransportError):
        async with (
            asyncio.timeout(_TIMEOUT),
            dispatcher.exchange(call, Needs(Strictness.EXEMPT)) as visit,
        ):
            return Reply(visit.status, visit.headers, await visit.read_all(_LIMIT))
    return Reply(502, ())


def _listed(reply: Reply) -> list[Json]:
    with suppress(AttributeError, RecursionError, ValueError):
        return listed_models({PATH: parse_answer(reply.body)})
    return []


def _known(dispatcher: Dispatcher) -> list[Json]:
    """For an engine that is down, whose pins are still served, or that has no such route."""
    backend = dispatcher.backend
    return [
        _entry(name)
        for name in (backend.description.models if backend.description else [backend.name])
    ]


def _entry(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "detproxy"}
