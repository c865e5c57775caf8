"""Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Any

from detproxy.dialects.answer import Answer, Choice, Reply
from detproxy.dialects.base import Dialect, names_remote_media
from detproxy.dialects.deltas import add_up, group_by_index, overlay
from detproxy.dialects.documents import Json, objects, parse_answer, section, serialise, without
from detproxy.dialects.framing import NAMED_SSE
from detproxy.reasons import Broken, Bypass, Unpinned

_DELTAS = {"text": "text_delta", "thinking": "thinking_delta", "signature": "signature_delta"}
_ERRORS = {400: "invalid_request_error", 413: "request_too_large", 429: "rate_limit_error"}
_ENGINES_TOOLS = ("web_search", "web_fetch", "code_execution")  # a type adds a date to these
# Some clients begin the system text with this line, whose hash is new in every request.
_BILLING_HASH = re.compile(r"\A(x-anthropic-billing-header:[^\n]*?cch=)\w+")


class Messages(Dialect):
    family = "anthropic-messages"
    prompt = "messages"
    framing = NAMED_SSE
    ending = re.compile(
        rb'"type"\s*:\s*"(?:message_delta|message_stop|error)"|\bevent: ?error\r?\n'
    )
    good_finishes = frozenset({"end_turn", "max_tokens", "stop_sequence", "tool_use"})
    ignored = frozenset({"stream", "metadata"})

    def converts(self, body: Json) -> bool:
        return True

    def question(self, model: str, prompt: str, tokens: int) -> Json:
        messages = [{"role": "user", "content": prompt}]
        return {"model": model, "messages": messages, "temperature": 0, "max_tokens": tokens}

    def essence(self, body: Json) -> Json:
        essence = super().essence(body)
        match essence.get("system"):
            case str(text):
                essence["system"] = _BILLING_HASH.sub(r"\1", text)
            case [{"text": str(text)} as first, *rest]:
                essence["system"] = [{**first, "text": _BILLING_HASH.sub(r"\1", text)}, *rest]
        return essence

    def obstacle(self, body: Json) -> Bypass | None:
        if any(str(t.get("type")).startswith(_ENGINES_TOOLS) for t in objects(body.get("tools"))):
            return Bypass.STATEFUL
        # Only a block's source is fetched. A URL in the input of a tool call is text.
        sources = [section(block, "source") for block in objects(body.get("messages"))]
        return Bypass.REMOTE_MEDIA if names_remote_media([{"content": sources}]) else None

    def read(self, document: Any) -> Answer:
        blocks = document["content"]
        choice = Choice(
            finish=document.get("stop_reason"),
            text="".join(block.get("text") or "" for block in blocks),
            reasoning="".join(block.get("thinking") or "" for block in blocks),
            tool_calls=[
                (str(b["name"]), serialise(b["input"]).decode()) for b in blocks if "input" in b
            ],
        )
        return Answer([choice], int(section(document, "usage").get("output_tokens") or 0))

    def assemble(self, events: list[Json]) -> object:
        if events[-1].get("type") != "message_stop":
            raise Broken(Unpinned.UNFINISHED)
        message = overlay(section(event, "message") for event in events)
        endings = [event for event in events if event["type"] == "message_delta"]
        blocks = group_by_index(e for e in events if e["type"].startswith("content_block"))
        usage = overlay(section(part, "usage") for part in (message, *endings))
        whole = {"type": "message", "role": "assistant", "content": [*map(_block, blocks)]}
        return message | overlay(event["delta"] for event in endings) | whole | {"usage": usage}

    def scatter(self, document: Any, reply: Reply) -> list[Json]:
        usage = section(document, "usage")
        stop = {name: document.get(name) for name in ("stop_reason", "stop_sequence")}
        begun = (
            document | dict.fromkeys(stop) | {"content": [], "usage": usage | {"output_tokens": 0}}
        )
        events = [{"type": "message_start", "message": begun}]
        for index, block in enumerate(document["content"]):
            events += [event | {"index": index} for event in _block_events(block)]
        return [
            *events,
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        ]

    def error(self, status: int, kind: str, message: str) -> Json:
        error = {"type": _ERRORS.get(status, "api_error"), "message": message, "reason": kind}
        return {"type": "error", "error": error}


def _block(events: list[Json]) -> Json:
    deltas = [without(event["delta"], "type") for event in events if "delta" in event]
    block = add_up([events[0]["content_block"], *deltas])
    if arguments := block.pop("partial_json", ""):
        block["input"] = parse_answer(arguments.encode())
    elif block["type"] == "tool_use":
        block.setdefault("input", {})
    return block


def _block_events(block: Json) -> Iterator[Json]:
    deltas = [
        {"type": kind, name: block[name]} for name, kind in _DELTAS.items() if block.get(name)
    ]
    empty: Json = {name: "" for name in _DELTAS if block.get(name)}
    if "input" in block:
        empty["input"] = {}
        deltas.append(
            {"type": "input_json_delta", "partial_json": serialise(block["input"]).decode()}
        )
    yield {"type": "content_block_start", "content_block": block | empty}
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop"}


MESSAGES = Messages()
