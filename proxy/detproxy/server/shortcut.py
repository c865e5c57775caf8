"""The commonest request's short way: seen before, arrived whole, and its pin fresh in memory.

It gives the response that the full way would, and leaves every other case to that.
"""

from time import time

from aiohttp import web
from multidict import CIMultiDict

from detproxy.divergence.audits import Auditor
from detproxy.pinning.planner import Planner
from detproxy.server.caller import ONE_WRITE
from detproxy.server.delivery import hit_headers
from detproxy.stores.tier import MemoryTier


class Shortcut:
    def __init__(self, planner: Planner, memory: MemoryTier, auditor: Auditor) -> None:
        self._planner = planner
        self._memory = memory
        self._auditor = auditor

    def hit(self, request: web.BaseRequest, body: bytes) -> web.Response | None:
        headers = request.headers
        if request.method != "POST" or "Origin" in headers or self._auditor.is_next():
            return None
        plan = self._planner.known(request.raw_path, headers.items(), body)
        if plan is None or (held := self._memory.fresh(plan.key)) is None:
            return None
        ready = held.heads.get(plan.form)
        if ready is None or time() >= ready[0]:  # `Age` has moved on
            reply = self._memory.reply(held, plan.dialect, plan.form)
            if len(reply.body) > ONE_WRITE:
                return None
            head = CIMultiDict(hit_headers(held.pin, reply))
            until = held.pin.provenance.created + int(head["Age"]) + 1
            ready = held.heads[plan.form] = until, head, reply.body
        self._auditor.pass_over()
        plan.dispatcher.backend.savings.add(held.pin)
        return web.Response(headers=ready[1], body=ready[2])
