"""SGLang's native `/generate`."""

import re
from itertools import pairwise
from typing import Any

from detproxy.dialects.answer import Answer, Choice, Reply, Token
from detproxy.dialects.base import Dialect
from detproxy.dialects.deltas import group_by_index, one_or_all
from detproxy.dialects.documents import Json, number, section
from detproxy.dialects.logprobs import logprob, token_id
from detproxy.reasons import Bypass

_MEDIA = ("image_data", "audio_data", "video_data")


class Generate(Dialect):
    family = "sglang-generate"
    prompt = "text"
    parameters = "sampling_params"
    seed = "sampling_seed"
    ending = re.compile(rb'"(?:finish_reason|error)"\s*:\s*["{]|\[DONE\]\s*\n')
    good_finishes = frozenset({"stop", "length"})
    ignored = frozenset({"stream", "rid", "priority", "log_metrics"})
    done = b"[DONE]"

    def converts(self, body: Json) -> bool:
        return not (_batch(body) or self.choices(body) > 1 or body.get("return_logprob"))

    def question(self, model: str, prompt: str, tokens: int) -> Json:
        return {"text": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": tokens}}

    def obstacle(self, body: Json) -> Bypass | None:
        media = [body.get(name) for name in _MEDIA]
        while media:
            match media.pop():
                case str(text) if not text.startswith("data:") and re.search(r"[.:]", text):
                    return Bypass.REMOTE_MEDIA  # a URL or a path: bare base64 has neither sign
                case list(items):
                    media += items
                case dict(fields):
                    media.append(fields.get("url"))
        return None

    def choices(self, body: Json) -> int:
        return (_batch(body) or 1) * int(number(self.options(body).get("n")) or 1)

    def read(self, document: Any) -> Answer:
        results = document if isinstance(document, list) else [document]
        tokens = sum(int(result["meta_info"].get("completion_tokens") or 0) for result in results)
        return Answer([*map(_choice, results)], tokens)

    def assemble(self, events: list[Json]) -> object:
        return one_or_all([*map(_whole, group_by_index(events))])

    def scatter(self, document: Any, reply: Reply) -> list[Json]:
        return [document]  # one chunk is right whether chunks are cumulative or not


def _batch(body: Json) -> int:
    """How many prompts a list has, or 0 for a request with one."""
    match body.get("text") or body.get("input_ids"):
        case [str() | list(), *_] as prompts:
            return len(prompts)
    return 0


def _choice(result: Json) -> Choice:
    meta = result["meta_info"]
    tokens, prompt_tokens = (
        [
            Token(token_id(id_), str(text or ""), logprob(value))
            for value, id_, text in meta.get(name) or ()
        ]
        for name in ("output_token_logprobs", "input_token_logprobs")
    )
    finish = section(meta, "finish_reason").get("type")
    return Choice(finish, str(result.get("text") or ""), tokens=tokens, prompt_tokens=prompt_tokens)


def _whole(events: list[Json]) -> Json:
    """A chunk has the whole text so far, unless the server was started otherwise."""
    last, texts = events[-1], [event.get("text") or "" for event in events]
    generated = last["meta_info"].get("completion_tokens") or 0
    if len(last.get("output_ids") or ()) >= generated > 0:
        return last
    stopped = section(last["meta_info"], "finish_reason").get("type") == "stop"
    whole = last | {"text": texts[-1] if _cumulative(texts, stopped) else "".join(texts)}
    if "output_ids" in last:
        whole["output_ids"] = [id_ for event in events for id_ in event.get("output_ids") or ()]
    return whole


def _cumulative(texts: list[str], stopped: bool) -> bool:
    """Some builds send only the new ids beside the whole text, so the texts must tell."""
    if stopped and len(texts) > 1 and texts[-1] and texts[-2].startswith(texts[-1]):
        texts = texts[:-1]  # a stop adds no text, and can trim some
    grew = len(texts) == 1 or len(texts[-1]) > len(texts[0])  # unlike a token that repeats
    return grew and all(b.startswith(a) for a, b in pairwise(texts))


SGLANG_GENERATE = Generate()
