"""OpenAI chat and completions."""

import re
from abc import abstractmethod
from dataclasses import replace
from typing import Any

from detproxy.dialects.answer import Answer, Choice, Form, Reply, Token
from detproxy.dialects.base import TOP_LOGPROBS, Dialect, names_remote_media
from detproxy.dialects.deltas import add_up, group_by_index, overlay
from detproxy.dialects.documents import Json, number, section, serialise, without
from detproxy.dialects.logprobs import listed_tokens, parallel_tokens, ranked_tokens, token_id
from detproxy.reasons import Bypass


class OpenAI(Dialect):
    """What chat and completions share: choices by index, a usage chunk and `[DONE]`."""

    ending = re.compile(rb'"(?:finish_reason"\s*:\s*"[^"]|error"\s*:\s*["{])|\[DONE\]\s*\n')
    good_finishes = frozenset(
        {"stop", "length", "tool_calls", "function_call", "eos_token", "stop_sequence"}
    )
    ignored = frozenset(
        {"stream", "stream_options", "user", "safety_identifier", "request_id", "priority"}
    )
    done = b"[DONE]"
    unary_object: str
    chunk_object: str

    def form(self, body: Json) -> Form:
        stream = body.get("stream") is True
        return Form(stream, not stream or bool(_stream_options(body).get("include_usage")))

    def converts(self, body: Json) -> bool:
        return not (
            body.get("echo")
            or body.get("prompt_logprobs") is not None
            or _usage_in_every_chunk(body)
        )

    def with_extras(self, body: Json) -> Json:
        return body | {"stream_options": _stream_options(body) | {"include_usage": True}}

    def question(self, model: str, prompt: str, tokens: int) -> Json:
        asked = {self.prompt: self._as_prompt(prompt), "temperature": 0, "max_tokens": tokens}
        return {"model": model} | asked if model else asked

    def with_prompt_logprobs(self, body: Json) -> Json:
        return body | {"prompt_logprobs": 0}

    def essence(self, body: Json) -> Json:
        essence = super().essence(body)
        if _usage_in_every_chunk(body):
            essence["stream_options"] = {"continuous_usage_stats": True}
        return essence

    def choices(self, body: Json) -> int:
        return int(number(body.get("n")) or 1)

    def read(self, document: Any) -> Answer:
        choices = sorted(document["choices"], key=lambda choice: choice.get("index", 0))
        tokens = section(document, "usage").get("completion_tokens") or 0
        return Answer([self._with_tokens(choice, document) for choice in choices], int(tokens))

    def assemble(self, events: list[Json]) -> Json:
        parts = group_by_index(part for event in events for part in event.get("choices") or ())
        first = {name: events[0][name] for name in ("id", "created") if events[0].get(name)}
        choices = [self._assemble_choice(choice) for choice in parts]
        return overlay(events) | first | {"object": self.unary_object, "choices": choices}

    def scatter(self, document: Any, reply: Reply) -> list[Json]:
        envelope = without(document, "usage") | {"object": self.chunk_object}
        parts = [part for choice in document["choices"] for part in self._scatter_choice(choice)]
        events = [envelope | {"choices": [part]} for part in parts]
        if usage := document.get("usage"):
            events.append(envelope | {"choices": [], "usage": usage})
        return events

    def plain_event(self, event: Json) -> Json | None:
        return None if event.get("usage") and not event.get("choices") else event

    def _with_tokens(self, choice: Json, document: Json) -> Choice:
        logprobs, usage = section(choice, "logprobs"), section(document, "usage")
        tokens = listed_tokens(logprobs.get("content")) or parallel_tokens(logprobs)
        prompt = ranked_tokens(choice.get("prompt_logprobs") or document.get("prompt_logprobs"))
        generated = usage.get("completion_tokens") or 0
        # An echo begins with a token that has no logprob, and holds more than was generated.
        if (logprobs.get("token_logprobs") or [0])[0] is None and len(tokens) > generated:
            echoed = max(len(tokens) - generated // len(document["choices"]), 1)
            prompt, tokens = prompt or tokens[:echoed], tokens[echoed:]
        if (ids := choice.get("token_ids")) and len(tokens) in (0, len(ids)):
            known = tokens or [Token(None, "", None)] * len(ids)
            tokens = [
                token._replace(id=token_id(id_)) for token, id_ in zip(known, ids, strict=True)
            ]
        return replace(self._read_choice(choice), tokens=tokens, prompt_tokens=prompt)

    def _as_prompt(self, text: str) -> object:
        return text

    def _assemble_choice(self, parts: list[Json]) -> Json:
        summed = add_up([{name: part[name] for name in _SUMMED if name in part} for part in parts])
        # Clients keep the last reason, but a bad one stands wherever it came.
        reasons = [part["finish_reason"] for part in reversed(parts) if part.get("finish_reason")]
        finish = min(reasons, key=lambda reason: reason in self.good_finishes, default=None)
        return overlay(parts) | summed | {"finish_reason": finish}

    @abstractmethod
    def _read_choice(self, choice: Json) -> Choice: ...

    @abstractmethod
    def _scatter_choice(self, choice: Json) -> list[Json]: ...


class Chat(OpenAI):
    family = "openai-chat"
    prompt = "messages"
    unary_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def obstacle(self, body: Json) -> Bypass | None:
        return Bypass.REMOTE_MEDIA if names_remote_media(body.get("messages")) else None

    def with_top_logprobs(self, body: Json) -> Json:
        if body.get("tools") or (number(body.get("top_logprobs")) or 0) > 1:
            return body  # tokens do not line up with parsed tool calls
        return body | {"logprobs": True, "top_logprobs": TOP_LOGPROBS}

    def _as_prompt(self, text: str) -> object:
        return [{"role": "user", "content": text}]

    def _read_choice(self, choice: Json) -> Choice:
        message = choice["message"]
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        if legacy := message.get("function_call"):
            functions.append(legacy)
        return Choice(
            finish=choice.get("finish_reason"),
            text=_text(message.get("content") or message.get("refusal")),
            reasoning=_text(message.get("reasoning") or message.get("reasoning_content")),
            tool_calls=[(_text(f.get("name")), _text(f.get("arguments"))) for f in functions],
        )

    def _assemble_choice(self, parts: list[Json]) -> Json:
        deltas = [part.get("delta") or {} for part in parts]
        message = {"role": "assistant", "content": None}
        message |= add_up([without(delta, "role", "tool_calls") for delta in deltas])
        if calls := group_by_index(c for delta in deltas for c in delta.get("tool_calls") or ()):
            whole: Json = {"tool_calls": [_assemble_tool_call(call) for call in calls]}
            message |= whole | {"content": message["content"] or None}
        return without(super()._assemble_choice(parts), "delta") | {"message": message}

    def _scatter_choice(self, choice: Json) -> list[Json]:
        # The openai client counts the logprobs of a stream's first chunk twice, and joins roles
        # as it joins text. So the role goes alone, and once.
        role = {"role": choice["message"].get("role", "assistant")}
        opening = {"index": choice.get("index", 0), "delta": role, "finish_reason": None}
        return [opening, without(choice, "message") | {"delta": without(delta(choice), "role")}]


class Completions(OpenAI):
    family = "openai-completions"
    prompt = "prompt"
    unary_object = chunk_object = "text_completion"

    def essence(self, body: Json) -> Json:
        essence = super().essence(body)
        if len(prompts := self.prompts(body)) == 1 and "prompt" in body:
            essence["prompt"] = prompts[0]
        return essence

    def obstacle(self, body: Json) -> Bypass | None:
        return Bypass.PROMPT_LIST if len(self.prompts(body)) > 1 else None

    def with_top_logprobs(self, body: Json) -> Json:
        if body.get("echo") or (number(body.get("logprobs")) or 0) > 1:
            return body
        return body | {"logprobs": TOP_LOGPROBS}

    def prompts(self, body: Json) -> list[Any]:
        """The request's prompts. A list that holds a token id is one prompt."""
        prompt = body.get("prompt")
        if isinstance(prompt, list) and prompt and all(map(_is_one_prompt, prompt)):
            return prompt
        return [prompt]

    def _read_choice(self, choice: Json) -> Choice:
        return Choice(finish=choice.get("finish_reason"), text=_text(choice["text"]))

    def _scatter_choice(self, choice: Json) -> list[Json]:
        return [choice]


CHAT = Chat()
COMPLETIONS = Completions()

_SUMMED = ("text", "logprobs", "token_ids")


def delta(choice: Json) -> Json:
    """A unary choice's whole message as one delta."""
    message: Json = choice["message"]
    if not message.get("tool_calls"):
        return without(message, "tool_calls")
    calls = [
        call | {"index": index, "function": _with_text_arguments(call["function"])}
        for index, call in enumerate(message["tool_calls"])
    ]
    return message | {"tool_calls": calls}


def _with_text_arguments(function: Json) -> Json:
    return function | {"arguments": _text(function.get("arguments"))}


def _assemble_tool_call(parts: list[Json]) -> Json:
    functions = [part.get("function") or {} for part in parts]
    # Some engines repeat the name in every chunk, and some send it in pieces.
    names = [function["name"] for function in functions if function.get("name")]
    name = names[0] if len(set(names)) == 1 else "".join(names)
    arguments = "".join(_text(function.get("arguments")) for function in functions)
    call = overlay([{field: v for field, v in part.items() if v} for part in parts])
    return without(call, "index") | {"function": {"name": name, "arguments": arguments}}


def _text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else serialise(value).decode()


def _is_one_prompt(item: object) -> bool:
    ids = isinstance(item, list) and any(type(token) is int for token in item)
    return ids or isinstance(item, str)


def _stream_options(body: Json) -> Json:
    return section(body, "stream_options")


def _usage_in_every_chunk(body: Json) -> bool:
    options = _stream_options(body)
    return bool(options.get("include_usage") and options.get("continuous_usage_stats"))
