"""Ollama's native routes, which stream unless told not to."""

import re
from dataclasses import dataclass
from typing import Any

from detproxy.dialects.answer import Answer, Choice, Form, Reply
from detproxy.dialects.base import TOP_LOGPROBS, Dialect
from detproxy.dialects.deltas import add_up
from detproxy.dialects.documents import Json, section, serialise, without
from detproxy.dialects.framing import JsonLines
from detproxy.dialects.logprobs import listed_tokens
from detproxy.reasons import Bypass

_SAID = ("response", "thinking", "message", "logprobs")


class _Lines(JsonLines):
    def mark(self, ending: bytes, note: str) -> bytes:
        # Ollama's client rejects a line that says nothing, so a mark cannot stand alone.
        empty = {"response": "", "message": {"role": "assistant", "content": ""}, "done": False}
        return super().mark(ending if ending.strip() else self.frame(empty), note)


@dataclass(eq=False)
class Native(Dialect):
    family: str
    prompt: str

    parameters = "options"
    framing = _Lines()
    ending = re.compile(rb'"(?:done"\s*:\s*true|error"\s*:\s*["{])')
    good_finishes = frozenset({"stop", "length"})
    ignored = frozenset({"stream", "keep_alive"})

    def form(self, body: Json) -> Form:
        return Form(stream=body.get("stream") is not False, extras=True)

    def converts(self, body: Json) -> bool:
        return True

    def question(self, model: str, prompt: str, tokens: int) -> Json:
        asked = prompt if self.prompt == "prompt" else [{"role": "user", "content": prompt}]
        options = {"temperature": 0, "num_predict": tokens}
        return {"model": model, self.prompt: asked, "options": options, "stream": False}

    def with_top_logprobs(self, body: Json) -> Json:
        return (
            body
            if body.get("logprobs")
            else body | {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        )

    def obstacle(self, body: Json) -> Bypass | None:
        return None if body.get(self.prompt) else Bypass.STATEFUL  # it loads or unloads the model

    def read(self, document: Any) -> Answer:
        said = document.get("message", document)
        functions = [call["function"] for call in said.get("tool_calls") or ()]
        choice = Choice(
            finish=document.get("done_reason") if document.get("done") else None,
            text=str(said.get("content") or said.get("response") or ""),
            reasoning=str(said.get("thinking") or ""),
            tool_calls=[
                (str(f["name"]), serialise(f.get("arguments")).decode()) for f in functions
            ],
            tokens=listed_tokens(document.get("logprobs")),
        )
        return Answer([choice], int(document.get("eval_count") or 0))

    def assemble(self, events: list[Json]) -> object:
        whole = events[-1] | add_up([{n: e[n] for n in _SAID if n in e} for e in events])
        if "message" in whole:
            whole["message"]["role"] = section(events[0], "message").get("role", "assistant")
        return whole

    def scatter(self, document: Any, reply: Reply) -> list[Json]:
        first = {
            name: document[name] for name in ("model", "created_at", *_SAID) if name in document
        }
        nothing: Json = {"response": ""}
        if "message" in document:
            nothing = {"message": {"role": document["message"].get("role"), "content": ""}}
        return [first | {"done": False}, without(document, *_SAID) | nothing]

    def error(self, status: int, kind: str, message: str) -> Json:
        return {"error": message, "reason": kind}


OLLAMA_GENERATE = Native("ollama-generate", "prompt")
OLLAMA_CHAT = Native("ollama-chat", "messages")
