"""Reading a reply, and giving it the form that a caller asked for."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from detproxy.dialects import lists
from detproxy.dialects.answer import Answer, Form, Reply
from detproxy.dialects.base import Dialect
from detproxy.dialects.documents import Json, parse_answer, serialise
from detproxy.reasons import Broken, Unpinned

_JSON = "application/json"


def read(dialect: Dialect, reply: Reply, choices: int = 1) -> Answer:
    """What a whole and well-ended reply says. Any other raises `Broken`."""
    if reply.status != 200:
        reason = Unpinned.REJECTED if 400 <= reply.status < 500 else Unpinned.ENGINE_ERROR
        raise Broken(reason, status=reply.status)
    with _shape_checked():
        answer = dialect.read(document(dialect, reply))
        finished = all(choice.finish in dialect.good_finishes for choice in answer.choices)
    # A stream can lose a whole choice and look complete. A document that parses cannot.
    if not finished or len(answer.choices) < (max(choices, 1) if reply.streamed else 1):
        raise Broken(Unpinned.UNFINISHED)
    return answer


def read_for_pin(dialect: Dialect, reply: Reply, choices: int, *, converts: bool) -> Answer:
    """A pin is for good, so one that a later caller's form could not be made of is broken too."""
    answer = read(dialect, reply, choices)
    if converts and not reply.streamed:  # reading a stream has made its other form already
        _converted(dialect, reply)
    return answer


def render(dialect: Dialect, reply: Reply, form: Form) -> Reply:
    """The reply in a caller's form. Where it already has that form, its bytes are kept."""
    if reply.streamed != form.stream:
        reply = _converted(dialect, reply)
    if form.extras:
        return reply
    if reply.streamed:
        return replace(reply, body=plain_stream(dialect, reply.body))
    with suppress(Broken), _shape_checked():
        reply = replace(reply, body=serialise(dialect.plain_document(document(dialect, reply))))
    return reply


def joined(replies: list[Reply]) -> bytes:
    """The unary answers to a list's prompts, as one."""
    with _shape_checked():
        return serialise(lists.join([_unless_error(parse_answer(r.body)) for r in replies]))


def error_reply(dialect: Dialect, event: Json) -> Reply:
    """An error event as the unary reply that it would have been."""
    return Reply(dialect.error_status(event), (("Content-Type", _JSON),), serialise(event))


def first_payload(dialect: Dialect, data: bytes) -> bytes:
    """Of the first whole frame that is no comment, or nothing."""
    framing = dialect.framing
    return next(filter(None, map(framing.payload, framing.split(data[: framing.whole(data)]))), b"")


def is_overload(dialect: Dialect, payload: bytes) -> bool:
    try:
        with _shape_checked():
            _unless_error(parse_answer(payload))
    except Broken as broken:
        return isinstance(broken.error, dict) and dialect.error_status(broken.error) == 429
    return False


def plain_stream(dialect: Dialect, data: bytes) -> bytes:
    """Frames without the extras, which come only with or after the ending."""
    start = ending_of(dialect, data)
    frames = dialect.framing.split(data[start:])
    return data[:start] + b"".join(_plain_frame(dialect, frame) for frame in frames)


def ending_of(dialect: Dialect, data: bytes) -> int:
    """Where the frames that wait for the commit begin, or else the length of the data."""
    found = dialect.ending.search(data)
    return dialect.framing.whole(data, 0, found.start()) if found else len(data)


def document(dialect: Dialect, reply: Reply) -> object:
    """The reply as a unary answer, parsed."""
    with _shape_checked():
        if not reply.streamed:
            return _unless_error(parse_answer(reply.body))
        payloads = [p for p in map(dialect.framing.payload, dialect.framing.split(reply.body)) if p]
        closed = bool(payloads) and payloads[-1] == b"[DONE]"
        if closed:
            payloads.pop()
        events: list[Json] = [_unless_error(parse_answer(payload)) for payload in payloads]
        if not events or (dialect.done and not closed and not dialect.done_optional):
            raise Broken(Unpinned.UNFINISHED)
        return dialect.assemble(events)


def _converted(dialect: Dialect, reply: Reply) -> Reply:
    whole = document(dialect, reply)
    if reply.streamed:
        content_type, body = _JSON, serialise(whole)
    else:
        with _shape_checked():
            frames = [dialect.framing.frame(event) for event in dialect.scatter(whole, reply)]
        done = b"data: %b\n\n" % dialect.done if dialect.done else b""
        content_type, body = dialect.framing.content_type, b"".join(frames) + done
    kept = [header for header in reply.headers if header[0].lower() != "content-type"]
    return Reply(reply.status, (("Content-Type", content_type), *kept), body, not reply.streamed)


def _plain_frame(dialect: Dialect, frame: bytes) -> bytes:
    with suppress(Broken), _shape_checked():
        event = parse_answer(dialect.framing.payload(frame))
        plain = dialect.plain_event(event)
        if plain is not event:
            return dialect.framing.frame(plain) if plain else b""
    return frame


def _unless_error(value: Json) -> Json:
    if isinstance(value, dict) and (
        value.get("error") or "error" in (value.get("object"), value.get("type"))
    ):
        raise Broken(Unpinned.ERROR_EVENT, value)
    return value


@contextmanager
def _shape_checked() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        raise Broken(Unpinned.MALFORMED) from None
