"""OpenAI's Responses API, without its state."""

import re
from collections.abc import Iterator
from typing import Any

from detproxy.dialects.answer import Answer, Choice, Reply
from detproxy.dialects.base import Dialect, names_remote_media
from detproxy.dialects.documents import Json, objects, section
from detproxy.dialects.framing import NAMED_SSE
from detproxy.dialects.logprobs import listed_tokens
from detproxy.dialects.openai import OpenAI
from detproxy.reasons import Broken, Bypass, Unpinned

_STATE = ("previous_response_id", "conversation", "background", "prompt", "store")
_LAST_EVENTS = ("response.completed", "response.incomplete")
_CALLERS_TOOLS = ("function", "custom", "namespace")  # the engine runs any other kind itself


class Responses(Dialect):
    family = "openai-responses"
    prompt = "input"
    framing = NAMED_SSE
    ending = re.compile(
        rb'"(?:type"\s*:\s*"(?:response\.(?:completed|incomplete|failed)|error)"|error"\s*:\s*["{])'
    )
    good_finishes = frozenset({"completed", "max_output_tokens"})
    ignored = OpenAI.ignored

    def converts(self, body: Json) -> bool:
        return True

    def question(self, model: str, prompt: str, tokens: int) -> Json:
        return {"model": model, "input": prompt, "temperature": 0, "max_output_tokens": tokens}

    def obstacle(self, body: Json) -> Bypass | None:
        tools = body.get("tools") if isinstance(body.get("tools"), list) else []
        if (
            any(body.get(name) for name in _STATE)
            or any(isinstance(t, dict) and t.get("type") not in _CALLERS_TOOLS for t in tools or ())
            or any(map(_is_reference, objects(body.get("input"))))
        ):
            return Bypass.STATEFUL
        return Bypass.REMOTE_MEDIA if names_remote_media(body.get("input")) else None

    def read(self, document: Any) -> Answer:
        items = document["output"]

        def parts(kind: str) -> list[Json]:
            held = [i.get("content") or i.get("summary") or () for i in items if i["type"] == kind]
            return [part for content in held for part in content]

        choice = Choice(
            finish=section(document, "incomplete_details").get("reason") or document.get("status"),
            text="".join(
                part.get("text") or part.get("refusal") or "" for part in parts("message")
            ),
            reasoning="".join(part.get("text") or "" for part in parts("reasoning")),
            tool_calls=[
                (str(i["name"]), str(i.get("arguments") or i.get("input") or ""))
                for i in items
                if "name" in i
            ],
            tokens=[
                token for part in parts("message") for token in listed_tokens(part.get("logprobs"))
            ],
        )
        return Answer([choice], int(section(document, "usage").get("output_tokens") or 0))

    def assemble(self, events: list[Json]) -> object:
        if error := section(events[-1], "response").get("error"):
            raise Broken(Unpinned.ERROR_EVENT, {"error": error})
        if events[-1].get("type") not in _LAST_EVENTS:
            raise Broken(Unpinned.UNFINISHED)
        return events[-1]["response"]

    def scatter(self, document: Any, reply: Reply) -> list[Json]:
        begun = document | {"status": "in_progress", "output": [], "usage": None}
        steps: list[tuple[str, Json]] = [
            (kind, {"response": begun}) for kind in ("created", "in_progress")
        ]
        for index, item in enumerate(document["output"]):
            steps += [(kind, {"output_index": index} | rest) for kind, rest in _item_steps(item)]
        steps.append((document["status"], {"response": document}))
        return [
            {"type": f"response.{kind}", "sequence_number": number} | rest
            for number, (kind, rest) in enumerate(steps)
        ]

    def error(self, status: int, kind: str, message: str) -> Json:
        return {"type": "error", "code": kind, "message": message} | super().error(
            status, kind, message
        )


def _is_reference(item: Json) -> bool:
    """To an item that the engine has stored. Its type may be left out."""
    return item.get("type") == "item_reference" or ("id" in item and item.keys() <= {"id", "type"})


def _item_steps(item: Json) -> Iterator[tuple[str, Json]]:
    empty: Json = {name: type(item[name])() for name in ("content", "arguments") if item.get(name)}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    owner = {"item_id": item.get("id")}
    for index, part in enumerate(item.get("content") or ()):
        place = owner | {"content_index": index}
        field = "refusal" if part["type"] == "refusal" else "text"
        scores = {"logprobs": part.get("logprobs") or []}
        yield "content_part.added", place | {"part": part | {field: ""}}
        yield f"{part['type']}.delta", place | scores | {"delta": part.get(field, "")}
        yield f"{part['type']}.done", place | scores | {field: part.get(field, "")}
        yield "content_part.done", place | {"part": part}
    if "arguments" in item:
        yield "function_call_arguments.delta", owner | {"delta": item["arguments"]}
        yield (
            "function_call_arguments.done",
            owner | {name: item.get(name) for name in ("name", "arguments")},
        )
    yield "output_item.done", {"item": item}


RESPONSES = Responses()
