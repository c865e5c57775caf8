"""Telling a model that loops on one prompt from a build that is broken for all."""

import asyncio
from enum import StrEnum

from detproxy import logs
from detproxy.answers import guard
from detproxy.dialects.documents import parse_request, serialise
from detproxy.metrics import Metrics
from detproxy.pinning.plan import Plan
from detproxy.pinning.upstream import ask
from detproxy.reasons import Broken, Refused
from detproxy.routing.needs import Needs
from detproxy.routing.replica import Replica
from detproxy.routing.transport import Call
from detproxy.tasks import Tasks

# Each breaks off mid-sentence, so that a base model has something to say as well as a chat model.
# There are two because a small, healthy model can loop on any one.
_PROMPTS = (
    "To make a cup of tea, first boil some water. The next steps are to",
    "The Moon orbits the Earth once a month, and its gravity causes",
)
_TOKENS = 64
_STRIKES = 2
_PROBE_INTERVALS = 2  # between the canaries of a distrusted replica


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"


Canary = tuple[Plan, list[Call]]


class Canaries:
    def __init__(self, probe_interval: float, limit: int, metrics: Metrics, tasks: Tasks) -> None:
        self._pause = _PROBE_INTERVALS * probe_interval
        self._limit = limit
        self._metrics = metrics
        self._tasks = tasks
        self._running: dict[tuple[Replica, str, str], asyncio.Task[Verdict]] = {}
        # For each distrusted replica. None after an error: its credentials may have expired.
        self._standing: dict[Replica, Canary | None] = {}

    async def judge(self, replica: Replica, plan: Plan, call: Call) -> Verdict:
        """Asks with the model, route and credentials of the suspect request."""
        name = replica, plan.model, plan.parts.scope
        if name not in self._running:  # callers at once share one
            self._running[name] = self._tasks.spawn(self._judge(replica, _canary(plan, call)))
            self._running[name].add_done_callback(lambda _: self._running.pop(name))
        return await asyncio.shield(self._running[name])

    async def _judge(self, replica: Replica, canary: Canary) -> Verdict:
        verdict = await self._run(replica, canary)
        if verdict is Verdict.FAILED and not replica.distrusted:
            replica.distrusted = True
            logs.warning("a replica is distrusted: it failed its canary", **replica.place._asdict())
            canary[0].dispatcher.monitor.on_news()
            self._tasks.spawn(self._watch(replica, canary))
        return verdict

    def note_sound(self, replica: Replica, plan: Plan, call: Call) -> None:
        replica.strikes = 0
        for waiting, canary in self._standing.items():
            if canary is None and waiting.place.backend == replica.place.backend:
                self._standing[waiting] = _canary(plan, call)

    def note_overruled(self, replica: Replica, plan: Plan, call: Call) -> None:
        """While others mend its answers, nothing else would find out that a replica is broken."""
        replica.strikes += 1
        if replica.strikes >= _STRIKES and not replica.distrusted:
            replica.strikes = 0
            self._tasks.spawn(self.judge(replica, plan, call))

    async def _watch(self, replica: Replica, canary: Canary) -> None:
        dispatcher = canary[0].dispatcher
        self._standing[replica] = canary
        try:
            while replica.distrusted:
                await asyncio.sleep(self._pause)
                if replica not in dispatcher.backend.replicas:
                    return
                canary = self._standing[replica] = self._standing[replica] or canary
                if (verdict := await self._run(replica, canary)) is Verdict.ERROR:
                    self._standing[replica] = None
                replica.distrusted = verdict is not Verdict.PASSED
        finally:
            del self._standing[replica]
        logs.info("a replica is trusted again", **replica.place._asdict())
        dispatcher.monitor.on_news()

    async def _run(self, replica: Replica, canary: Canary) -> Verdict:
        verdict = Verdict.ERROR
        try:
            verdict = Verdict.PASSED if await self._any_sound(replica, canary) else Verdict.FAILED
        except Exception as error:  # which must not end the watch over a distrusted replica
            if not isinstance(error, Broken | Refused):
                logs.exception("a canary failed to run")
        if replica in canary[0].dispatcher.backend.replicas:
            self._metrics.canaries.labels(*replica.place, verdict).inc()
        return verdict

    async def _any_sound(self, replica: Replica, canary: Canary) -> bool:
        plan, calls = canary
        for prompt, call in zip(_PROMPTS, calls, strict=True):
            answer = await ask(plan, call, Needs.of(replica), self._limit)
            if not (guard.doubt(answer, prompt) or guard.has_corrupt_logprobs(answer, prompt)):
                return True
        return False


def _canary(plan: Plan, call: Call) -> Canary:
    body = parse_request(call.body) or {}
    questions = [plan.dialect.question_like(body, prompt, _TOKENS) for prompt in _PROMPTS]
    return plan, [call._replace(body=serialise(question)) for question in questions]
