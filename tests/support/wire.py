"""Engines' wire formats, written apart from the proxy's dialects so that each checks the other."""

import json

CHAT_PATH = "/v1/chat/completions"
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
COMPLETION = {"model": "m", "prompt": "Hi", "temperature": 0}
GENERATE = {"inputs": "Hi", "parameters": {"do_sample": False}}


def sse(*events):
    return b"".join(
        b"data: %b\n\n" % (event if isinstance(event, bytes) else json.dumps(event).encode())
        for event in events
    )


def events_of(body):
    lines = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def text_of(document):
    """The text of a unary answer or of one event."""
    if isinstance(document, list):
        (document,) = document
    if "token" in document:
        return "" if document["token"]["special"] else document["token"]["text"]
    if "generated_text" in document:
        return document["generated_text"]
    choice = (document.get("choices") or [{}])[0]
    return (choice.get("message") or choice.get("delta") or {}).get("content") or choice.get(
        "text", ""
    )


def pages(kind, model="m", weights="v1"):
    """What each engine tells a probe. Other `weights` give another identity."""
    listed = {"id": model, "object": "model", "root": f"/models/{weights}"}
    return {
        "openai": {"/v1/models": {"data": [listed | {"owned_by": "acme"}]}},
        "vllm": {
            "/v1/models": {"data": [listed | {"owned_by": "vllm", "parent": None}]},
            "/version": {"version": "0.35.0"},
        },
        "tgi": {
            "/info": {
                "model_id": model,
                "model_sha": weights,
                "max_total_tokens": 4096,
                "version": "3.3.5",
            }
        },
        "llamacpp": {
            "/v1/models": {"data": [{"id": model, "owned_by": "llamacpp", "meta": {"size": 1}}]},
            "/props": {
                "model_path": f"/models/{weights}.gguf",
                "build_info": "b9222",
                "default_generation_settings": {"params": {"temperature": 0.8}},
            },
        },
    }[kind]


class OpenAIWire:
    good_finish = "stop"

    def __init__(self, body, number):
        self.chat = "messages" in body
        self.streams = body.get("stream") is True
        self.wants_usage = (body.get("stream_options") or {}).get("include_usage")
        self.envelope = {"id": f"call-{number}", "created": number, "model": body.get("model")}

    def token(self, pieces):
        return sse(self._chunk(pieces[-1], None, first=len(pieces) == 1))

    def ending(self, pieces, reason):
        usage = [self._chunk("", None) | {"choices": [], "usage": self._usage(pieces)}]
        return sse(self._chunk("", reason), *usage * bool(self.wants_usage), b"[DONE]")

    def document(self, pieces, reason):
        text = "".join(pieces)
        said = {"message": {"role": "assistant", "content": text}} if self.chat else {"text": text}
        return self.envelope | {
            "object": "chat.completion" if self.chat else "text_completion",
            "choices": [{"index": 0, **said, "finish_reason": reason}],
            "usage": self._usage(pieces),
        }

    def _chunk(self, text, reason, first=False):
        role = {"role": "assistant"} if first else {}
        said = {"delta": role | {"content": text}} if self.chat else {"text": text}
        return self.envelope | {
            "object": "chat.completion.chunk" if self.chat else "text_completion",
            "choices": [{"index": 0, **said, "finish_reason": reason}],
        }

    def _usage(self, pieces):
        return {
            "prompt_tokens": 3,
            "completion_tokens": len(pieces),
            "total_tokens": 3 + len(pieces),
        }


class TgiWire:
    good_finish = "eos_token"
    EOS = {"id": 2, "text": "</s>", "logprob": -0.1, "special": True}  # noqa: RUF012

    def __init__(self, body, path):
        options = body.get("parameters") or {}
        self.listed = path in ("/", "/invocations")
        self.streams = path == "/generate_stream" or (self.listed and body.get("stream") is True)
        self.wants_details = options.get("details") or options.get("decoder_input_details")

    def token(self, pieces):
        return sse(self._event(len(pieces), self._token(pieces[-1])))

    def ending(self, pieces, reason):
        details = self._summary(pieces, reason) | {"input_length": 3}
        last = {
            "generated_text": "".join(pieces),
            "details": details if self.wants_details else None,
        }
        return sse(self._event(len(pieces) + 1, self.EOS) | last)

    def document(self, pieces, reason):
        answer = {"generated_text": "".join(pieces)}
        if self.wants_details:
            tokens = [*map(self._token, pieces), self.EOS]
            answer["details"] = self._summary(pieces, reason) | {"prefill": [], "tokens": tokens}
        return [answer] if self.listed else answer

    def _event(self, index, token):
        return {"index": index, "token": token, "generated_text": None, "details": None}

    def _token(self, text):
        return {"id": 10 + sum(text.encode()), "text": text, "logprob": -0.5, "special": False}

    def _summary(self, pieces, reason):
        return {"finish_reason": reason, "generated_tokens": len(pieces) + 1, "seed": None}


def wire_for(path, body, number):
    return TgiWire(body, path) if "inputs" in body else OpenAIWire(body, number)
