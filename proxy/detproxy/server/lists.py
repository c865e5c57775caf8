"""A list of prompts: each item takes a request's way, and the caller gets them as one reply."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from detproxy.dialects import forms
from detproxy.dialects.answer import Headers, Reply
from detproxy.pinning.plan import PromptList
from detproxy.reasons import Broken, Outcome, Refusal, Refused, Unpinned
from detproxy.routing.transport import Call
from detproxy.server.recipient import Recipient
from detproxy.tasks import together

_AT_ONCE = 16
_FOR_EVERY_ITEM = (401, 403, 404, 429)  # no use in asking on after these


class Item(Recipient):
    """Keeps what a caller would have been sent."""

    __slots__ = ("_chunks", "_head", "_spend", "refused")

    def __init__(self, spend: Callable[[int], None]) -> None:
        super().__init__()
        self.refused: Refused | None = None
        self._head = Reply(0, ())
        self._chunks: list[bytes] = []
        self._spend = spend

    @property
    def reply(self) -> Reply:
        return replace(self._head, body=b"".join(self._chunks))

    async def send(self, reply: Reply, headers: Headers) -> None:
        await self.open(reply.status, headers)
        await self.write(reply.body)

    async def open(self, status: int, headers: Headers) -> None:
        self._head, self.status = Reply(status, headers), status

    async def write(self, data: bytes) -> None:
        self._spend(len(data))
        self._chunks.append(data)

    def cut(self) -> None:
        raise Refused(Refusal.BROKEN_ANSWER, Unpinned.CUT.meaning)


class ListDelivery:
    def __init__(self, prompts: PromptList, limit: int) -> None:
        self.items: list[Item] = []  # in the list's order, and without those never begun
        self._prompts = prompts
        self._room = limit

    async def gather(self, answer: Callable[[Recipient, Call], Awaitable[None]]) -> None:
        """An item's error stops no other that is under way, so that the sound ones are pinned."""
        calls, hopeless = self._prompts.calls(), False

        async def work() -> None:
            nonlocal hopeless
            while not hopeless and (call := next(calls, None)):
                self.items.append(item := Item(self._spend))
                try:
                    await answer(item, call)
                except Refused as refused:
                    item.refused = refused
                    item.count_as(Outcome.ERROR, refused.reason)
                hopeless = hopeless or bool(item.refused) or item.status in _FOR_EVERY_ITEM

        await together(work() for _ in range(min(_AT_ONCE, len(self._prompts.prompts))))

    async def deliver(self, caller: Recipient) -> None:
        failed = next((item for item in self.items if item.refused or item.status != 200), None)
        order = Outcome.UNPINNED, Outcome.MISS, Outcome.COLLAPSED, Outcome.HIT, Outcome.BYPASS
        telling = failed or min(self.items, key=lambda item: order.index(item.outcome))
        caller.plan = telling.plan
        if telling.refused:
            raise telling.refused
        reply = telling.reply
        if not failed:
            try:
                reply = replace(reply, body=forms.joined([item.reply for item in self.items]))
            except Broken:
                raise Refused(Refusal.BROKEN_ANSWER, Unpinned.MALFORMED.meaning) from None
        # The item that decides the outcome has the right `Cache-Status` for the whole.
        await caller.send(
            reply, tuple(h for h in reply.headers if h[0].lower() != "content-length")
        )
        caller.count_as(telling.outcome, telling.reason)

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise Refused(Refusal.TOO_MANY_PROMPTS, "Their answers pass `limits.bodies`.")
