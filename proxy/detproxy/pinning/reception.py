"""Taking in the engine's reply: live to those who stream, and whole for the commit."""

from dataclasses import dataclass, replace

from detproxy.dialects.answer import Reply
from detproxy.dialects.framing import ServerSentEvents
from detproxy.dialects.holdback import Holdback
from detproxy.pinning.flight import Flight
from detproxy.pinning.lease import Claim
from detproxy.pinning.plan import Plan
from detproxy.reasons import Unpinned
from detproxy.routing.transport import Response, TransportError

_ENDING_ROOM = 2**20  # so that under any limit the last events can be trimmed for each caller


@dataclass(frozen=True, slots=True)
class Received:
    reply: Reply  # without its body, if that was passed through
    rest: bytes  # held back from live callers
    cut: TransportError | None
    lost: Unpinned | None  # why it was passed through


async def receive(
    response: Response, plan: Plan, flight: Flight, claim: Claim, limit: int
) -> Received:
    head = Reply(response.status, response.headers)
    encoded = head.header("content-encoding").lower() not in ("", "identity")
    is_json = head.header("content-type").partition(";")[0].strip() == "application/json"
    is_document = is_json and isinstance(plan.dialect.framing, ServerSentEvents)
    streamed = plan.form.stream and head.status == 200 and not (encoded or is_document)
    head = replace(head, streamed=streamed)
    holdback = Holdback(plan.dialect) if streamed else None
    if streamed:
        flight.go_live(head)

    chunks: list[bytes] = []
    size, lost, cut = 0, None, None
    try:
        while chunk := await response.read():
            size += len(chunk)
            chunks.append(chunk)
            if holdback and (free := holdback.feed(chunk)):
                flight.send(free)
            if size <= limit and not encoded:
                continue
            if not lost:
                lost = Unpinned.ENCODED if encoded else Unpinned.TOO_LARGE
                flight.pass_through(head, lost, plan.form.stream)
                # Readers set the pace from here on, and no other flight should wait for them.
                await claim.release(failed=True)
            if not holdback:
                flight.send(b"".join(chunks))
            elif len(holdback.held) > max(limit, _ENDING_ROOM):
                flight.send(holdback.take())
            chunks.clear()
            await flight.keep_pace(limit)
            if not flight.seats:
                break
    except TransportError as error:
        cut = error
    rest = holdback.take() if holdback else b""
    return Received(replace(head, body=b"".join(chunks)), rest, cut, lost)


async def receive_unseen(response: Response, plan: Plan, limit: int) -> Received:
    """A reply that nobody gets before it has been judged."""
    try:
        body, cut = await response.read_all(limit), None
    except TransportError as error:
        body, cut = b"", error
    return Received(
        Reply(response.status, response.headers, body, plan.form.stream), b"", cut, None
    )
