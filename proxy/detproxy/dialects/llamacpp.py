"""llama.cpp's native `/completion`."""

import re
from typing import Any

from detproxy.dialects.answer import Answer, Choice, Form, Reply
from detproxy.dialects.base import TOP_LOGPROBS, Dialect
from detproxy.dialects.deltas import add_up, group_by_index, one_or_all
from detproxy.dialects.documents import Json, number, without
from detproxy.dialects.logprobs import listed_tokens
from detproxy.dialects.openai import COMPLETIONS

_SAID = ("content", "tokens", "completion_probabilities")
_RESHAPING = ("response_fields", "return_progress", "timings_per_token")


class Completion(Dialect):
    family = "llamacpp-completion"
    prompt = "prompt"
    # `response_fields` can leave out `stop`.
    ending = re.compile(rb'"(?:stop"\s*:\s*true|stop_type"\s*:|error"\s*:\s*["{])')
    good_finishes = frozenset({"eos", "word", "limit"})
    ignored = frozenset({"stream", "return_tokens"})

    def form(self, body: Json) -> Form:
        stream = body.get("stream") is True  # a stream always has token ids
        return Form(stream, extras=stream or bool(body.get("return_tokens")))

    def converts(self, body: Json) -> bool:
        return self.choices(body) == 1 and not any(body.get(name) for name in _RESHAPING)

    def with_extras(self, body: Json) -> Json:
        return body | {"return_tokens": True}

    def with_top_logprobs(self, body: Json) -> Json:
        return body if body.get("n_probs") else body | {"n_probs": TOP_LOGPROBS}

    def question(self, model: str, prompt: str, tokens: int) -> Json:
        return {"prompt": prompt, "temperature": 0, "n_predict": tokens}

    def choices(self, body: Json) -> int:
        each = number(body.get("n_cmpl")) or number(body.get("n")) or 1
        return len(COMPLETIONS.prompts(body)) * int(each)

    def read(self, document: Any) -> Answer:
        results = document if isinstance(document, list) else [document]
        choices = [
            Choice(
                finish=result.get("stop_type"),
                text=str(result["content"]),
                tokens=listed_tokens(result.get("completion_probabilities")),
            )
            for result in results
        ]
        return Answer(choices, sum(int(result.get("tokens_predicted") or 0) for result in results))

    def assemble(self, events: list[Json]) -> object:
        return one_or_all(
            [
                parts[-1] | add_up([{n: part[n] for n in _SAID if n in part} for part in parts])
                for parts in group_by_index(events)
            ]
        )

    def scatter(self, document: Any, reply: Reply) -> list[Json]:
        kept = ("index", *_SAID, "id_slot", "tokens_predicted", "tokens_evaluated")
        first = {name: document[name] for name in kept if name in document} | {"stop": False}
        return [first, without(document, *_SAID) | {"content": "", "tokens": []}]

    def plain_document(self, document: Any) -> object:
        if isinstance(document, list):
            return [self.plain_document(result) for result in document]
        return document | {"tokens": []} if "tokens" in document else document


COMPLETION = Completion()
