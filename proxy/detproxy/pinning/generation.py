"""A flight's work: lease, generate, judge, commit, and an ending for every caller."""

import time
from dataclasses import dataclass, replace

from detproxy import logs
from detproxy.answers.directives import Directive
from detproxy.answers.pin import Pin, Provenance, shared_headers
from detproxy.config import Limits
from detproxy.dialects import forms
from detproxy.dialects.documents import parse_request, serialise
from detproxy.pinning.flight import Again, Ending, Flight, NotPinned, Pinned, Seat
from detproxy.pinning.lease import Claim
from detproxy.pinning.plan import Plan
from detproxy.pinning.planner import DETERMINISM
from detproxy.pinning.reception import Received, receive
from detproxy.reasons import Broken, Refusal, Refused, Unpinned
from detproxy.routing.needs import Needs, Strictness
from detproxy.routing.replica import Replica
from detproxy.routing.transport import Call, end_to_end
from detproxy.stores.tier import Held


@dataclass(frozen=True, slots=True)
class Draft:
    """One reply of one replica."""

    received: Received
    replica: Replica
    identity: str | None  # as probed before the request
    seconds: float


class Generation:
    def __init__(self, flight: Flight, leader: Seat, claim: Claim, limits: Limits) -> None:
        self._flight = flight
        self._plan = leader.plan
        self._call = leader.call
        self._claim = claim
        self._limits = limits

    async def run(self) -> None:
        ending: Ending = Refused(Refusal.SHUTTING_DOWN)  # for callers who outstay a cancellation
        failed = False
        try:
            try:
                ending = await self._settle()
            except Refused as refusal:
                ending = refusal
            except Exception:
                logs.exception("a flight failed", key=self._plan.key)
                ending = Refused(Refusal.INTERNAL)
            failed = not (
                isinstance(ending, Pinned) or _about_the_caller(ending) or _unsent(ending)
            )
        finally:
            self._flight.end(lambda seat: self._ending_for(seat, ending))
            await self._claim.release(failed=failed)

    async def _settle(self) -> Ending:
        found = self._plan.unpinned or await self._claim.acquire()
        if isinstance(found, Held):
            return Pinned(found, found=not self._claim.waited)
        if found:
            self._flight.give_up_pin(found)
            if not self._flight.seats:
                return NotPinned(found)
        draft = await self._generate()
        # The work is done, and worth keeping even if its callers leave now.
        self._flight.outlive_callers()
        pin = self._judge(draft)
        outcome = pin if isinstance(pin, Unpinned) else await self._commit(pin, draft)
        reply, rest = draft.received.reply, draft.received.rest
        if isinstance(outcome, Unpinned):
            return NotPinned(outcome, reply, rest, cut=draft.received.cut is not None)
        return Pinned(outcome, reply, rest) if outcome.pin == pin else Pinned(outcome)

    async def _generate(self) -> Draft:
        plan, flight, backend = self._plan, self._flight, self._plan.dispatcher.backend
        needs = Needs(
            Strictness.REQUIRED if Directive.STRICT in plan.directives else Strictness.PREFERRED,
            accepts=lambda replica: backend.serves(replica, plan.model, plan.parts.identity),
            repeatable=True,
            stream=plan.dialect if plan.form.stream else None,
            on_solo=flight.outlive_callers,
        )
        async with plan.dispatcher.exchange(generation_call(plan, self._call), needs) as visit:
            visit.replica.generations.inc()
            received = await receive(visit, plan, flight, self._claim, self._limits.answer)
        identity = visit.description.identity_of(plan.model) if visit.description else None
        return Draft(received, visit.replica, identity, time.monotonic() - visit.began)

    def _judge(self, draft: Draft) -> Pin | Unpinned:
        plan, received, replica = self._plan, draft.received, draft.replica
        if received.cut:
            return Unpinned.CUT
        if not received.kept:
            return self._flight.unpinned or Unpinned.TOO_LARGE
        try:
            answer = forms.read(plan.dialect, received.reply, plan.choices)
        except Broken as broken:
            return broken.reason
        provenance = Provenance(
            engine=replica.engine.name if replica.engine else "unknown",
            build=replica.description.build if replica.description else "unknown",
            **replica.place._asdict(),
            created=time.time(),
            seconds=draft.seconds,
            tokens=answer.tokens,
        )
        reply = replace(received.reply, headers=shared_headers(received.reply.headers))
        return Pin(plan.key, plan.parts, plan.model, plan.dialect.family, provenance, reply)

    async def _commit(self, pin: Pin, draft: Draft) -> Held | Unpinned:
        if self._flight.unpinned:
            return self._flight.unpinned
        monitor = self._plan.dispatcher.monitor
        if not await monitor.confirms(draft.replica, self._plan.model, draft.identity):
            return Unpinned.IDENTITY_CHANGED
        return await self._claim.commit(pin)

    def _ending_for(self, seat: Seat, ending: Ending) -> Ending:
        if isinstance(ending, Refused) and _unsent(ending) and not seat.second_try:
            # A model that changed gives a new key, and another caller may be free to spill.
            strict = Directive.STRICT in self._plan.directives - seat.plan.directives
            return Again() if strict or ending.reason is Refusal.NO_REPLICA else ending
        if seat.leads or seat.second_try or not _about_the_caller(ending):
            return ending
        # A 400 can be about a field that the key leaves out, and so about one body alone.
        same_fault = _status(ending) not in (401, 403) and seat.call.body == self._call.body
        return ending if same_fault else Again()


def generation_call(plan: Plan, call: Call) -> Call:
    """The request as it goes upstream: it asks for an answer that can serve every caller."""
    body = call.body
    if not plan.form.extras:
        body = serialise(plan.dialect.with_extras(parse_request(body) or {}))
    headers = end_to_end(call.headers, "accept-encoding", DETERMINISM)
    # `off` keeps a second proxy behind this one from waiting on the same lease.
    ours = (("Accept-Encoding", "identity"), ("X-Determinism", "off"))
    return call._replace(headers=headers + ours, body=body)


def _status(ending: Ending) -> int | None:
    return ending.reply.status if isinstance(ending, NotPinned) and ending.reply else None


def _unsent(ending: Ending) -> bool:
    return isinstance(ending, Refused) and ending.reason in (Refusal.NO_REPLICA, Refusal.QUEUE_FULL)


def _about_the_caller(ending: Ending) -> bool:
    return _status(ending) in (400, 401, 403, 413, 415, 422)
