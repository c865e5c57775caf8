"""Re-running a sample of hits, since a hit measures nothing. An audit never changes a pin."""

import asyncio
import math
import random
import time
from collections import deque
from dataclasses import replace

from detproxy import logs
from detproxy.answers.compare import Comparison, Result, compare
from detproxy.answers.pin import Pin
from detproxy.answers.summary import timestamp
from detproxy.config import Settings
from detproxy.dialects import forms
from detproxy.dialects.answer import Answer
from detproxy.dialects.documents import Json, parse_request, serialise
from detproxy.engines.base import Decoding
from detproxy.metrics import Metrics
from detproxy.pinning.plan import Plan
from detproxy.pinning.upstream import ask
from detproxy.reasons import Broken, Refusal, Refused
from detproxy.routing.needs import Needs
from detproxy.routing.replica import Replica
from detproxy.routing.transport import Call
from detproxy.tasks import Tasks

_RECENT = 50
_BEFORE, _AFTER = 200, 300  # characters kept around a split


class Auditor:
    def __init__(self, settings: Settings, metrics: Metrics, tasks: Tasks) -> None:
        self.recent: deque[Json] = deque(maxlen=_RECENT)  # the newest first
        self._settings = settings
        self._metrics = metrics
        self._tasks = tasks
        self._running: asyncio.Task[None] | None = None
        self.gap = self._draw_gap()  # hits that come before the next one in the sample

    def takes_hit(self) -> bool:
        if self.gap >= 1:
            self.gap -= 1
            return False
        self.gap = self._draw_gap()
        return self._running is None or self._running.done()

    def start(self, plan: Plan, call: Call, pin: Pin) -> None:
        self._running = self._tasks.spawn(self._audit(plan, call, pin))

    def _draw_gap(self) -> float:
        """Hits until the next audit, as if each had been drawn for by itself."""
        rate = self._settings.audit_rate
        if rate in (0, 1):
            return 0 if rate else math.inf
        return random.expovariate(-math.log1p(-rate))

    async def _audit(self, plan: Plan, call: Call, pin: Pin) -> None:
        dispatcher = plan.dispatcher
        replica = dispatcher.placement.spare(
            lambda replica: dispatcher.backend.serves(replica, plan.model, plan.parts.identity)
        )
        if replica is None:
            return
        try:
            again = await self._ask(plan, call, replica)
            found = compare(forms.read(plan.dialect, pin.reply), again)
        except (Broken, Refused) as error:
            if error.reason is Refusal.NO_REPLICA:
                return  # a caller of another instance has it
            found = Comparison(Result.FAILED)
        if (
            found.split and plan.decoding is not Decoding.GREEDY
        ):  # a draw can pick a token of any rank
            found = replace(found, split=replace(found.split, margin=None))
        if replica in dispatcher.backend.replicas:
            self._count(found, replica)
        if found.result not in (Result.SAME, Result.FAILED):
            self._remember(found, pin, replica)

    async def _ask(self, plan: Plan, call: Call, replica: Replica) -> Answer:
        # Once it has turned us away it rests, so that we do not queue ahead of callers.
        needs = Needs.of(replica, unless=lambda: replica.resting)
        body, limit = parse_request(call.body) or {}, self._settings.limits.answer
        if (scored := plan.engine.with_top_logprobs(plan.dialect, body)) != body:
            try:
                return await ask(plan, call._replace(body=serialise(scored)), needs, limit)
            except Broken as broken:  # an engine can be set up to refuse logprobs
                if broken.status not in (400, 422):
                    raise
        return await ask(plan, call, needs, limit)

    def _count(self, found: Comparison, replica: Replica) -> None:
        metrics, place, split = self._metrics, replica.place, found.split
        metrics.audits.labels(found.result, *place).inc()
        if found.drift is not None:
            metrics.logprob_drift.labels(*place).observe(found.drift)
        if split is None:
            return
        unit, at = ("character", split.character) if split.token is None else ("token", split.token)
        metrics.split_position.labels(*place, unit).observe(at)
        if split.margin is not None:
            metrics.split_margin.labels(*place).observe(split.margin)
            metrics.wide_splits.labels(*place).inc(split.margin > self._settings.audit_margin)

    def _remember(self, found: Comparison, pin: Pin, replica: Replica) -> None:
        split = found.split
        margin = split.margin if split else None
        facts: Json = {
            "result": found.result,
            "key": pin.key,
            **replica.place._asdict(),
            "character": split and split.character,
            "token": split and split.token,
            "margin": margin,
            "wide": (margin or 0) > self._settings.audit_margin,
            "drift": found.drift,
        }
        if facts["wide"] or found.result is Result.SHIFTED:
            logs.warning("an audit found more than rounding", **facts)
        if split:
            text = split.excerpt(_BEFORE, _AFTER)
            facts |= {"shared": text["shared"], "pinned": text["first"], "audited": text["second"]}
        self.recent.appendleft({"time": timestamp(time.time()), **facts})
