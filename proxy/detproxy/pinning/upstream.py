"""Generations as the proxy sends them."""

from dataclasses import replace

from detproxy.dialects import forms
from detproxy.dialects.answer import Answer, Reply
from detproxy.dialects.documents import parse_request, serialise
from detproxy.pinning.plan import Plan
from detproxy.pinning.planner import DETERMINISM
from detproxy.reasons import Broken, Unpinned
from detproxy.routing.needs import Needs
from detproxy.routing.transport import Call, TransportError, end_to_end


def generation_call(plan: Plan, call: Call) -> Call:
    """The request, asking for an answer that can serve every caller."""
    body = call.body
    if not plan.form.extras:
        body = serialise(plan.dialect.with_extras(parse_request(body) or {}))
    headers = end_to_end(call.headers, "accept-encoding", DETERMINISM)
    # `off` keeps a second proxy behind this one from waiting on the same lease.
    ours = (("Accept-Encoding", "identity"), ("X-Determinism", "off"))
    return call._replace(headers=headers + ours, body=body)


async def ask(plan: Plan, call: Call, needs: Needs, limit: int) -> Answer:
    """A generation that no caller sees, on the plan's route. Raises `Broken` or `Refused`."""
    plan = replace(plan, form=plan.dialect.form(parse_request(call.body) or {}))
    needs = replace(needs, stream=plan.dialect if plan.form.stream else None)
    async with plan.dispatcher.exchange(generation_call(plan, call), needs) as visit:
        try:
            body = await visit.read_all(limit)
        except TransportError:
            raise Broken(Unpinned.CUT) from None
    reply = Reply(visit.status, visit.headers, body, plan.form.stream)
    return forms.read(plan.dialect, reply)
