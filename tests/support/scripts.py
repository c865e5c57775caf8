"""One answer, with reasoning and two tool calls, as engines send it on the agent routes."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from tests.support.libraries import messages, ollama_native, responses

# The second call's arguments look like the end of a stream.
CALLS = [("weather", {"city": "Zürich"}), ("note", {"done": True, "type": "error"})]
SAID = {"reasoning": "Let me see.", "text": "One moment.", "calls": CALLS}
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Route:
    path: str
    ask: Callable
    body: dict
    document: dict
    events: list

    async def stream(self, call, events):
        lines = self.path.startswith("/api/")
        await call.open(headers={"Content-Type": "application/x-ndjson"} if lines else None)
        for event in events:
            data = json.dumps(event)
            frame = f"{data}\n" if lines else f"event: {event['type']}\ndata: {data}\n\n"
            await call.write(frame.encode())
        call.end()

    async def answer(self, call):
        if call.body.get("stream", self.path.startswith("/api/")):
            await self.stream(call, self.events)
        else:
            call.reply(200, self.document)


def serve_tags(engine, *models):
    """Makes a scripted engine an Ollama with these entries in its list."""
    engine.pages = {"/": {}, "/api/version": {"version": "0.24.0"}, "/api/tags": {"models": models}}


def _halves(text):
    return text[:4], text[4:]


def _ollama():
    def line(**said):
        message = {"role": "assistant", "content": ""} | said
        return {"model": "m", "created_at": "2026-01-01", "message": message, "done": False}

    calls = [{"function": {"name": name, "arguments": given}} for name, given in CALLS]
    end = {"done": True, "done_reason": "stop", "eval_count": 9}
    return Route(
        "/api/chat",
        ollama_native,
        {"model": "m", "messages": HELLO, "options": {"temperature": 0}},
        line(thinking=SAID["reasoning"], content=SAID["text"], tool_calls=calls) | end,
        [
            *(line(thinking=piece) for piece in _halves(SAID["reasoning"])),
            *(line(content=piece) for piece in _halves(SAID["text"])),
            *(line(tool_calls=[call]) for call in calls),
            line() | end,
        ],
    )


def _messages():
    def deltas(kind, field, text):
        return [{"type": f"{kind}_delta", field: piece} for piece in _halves(text)]

    thought = deltas("thinking", "thinking", SAID["reasoning"])
    blocks = [
        (
            {"type": "thinking", "thinking": SAID["reasoning"], "signature": "c2ln"},
            {"thinking": "", "signature": ""},
            [*thought, {"type": "signature_delta", "signature": "c2ln"}],
        ),
        (
            {"type": "text", "text": SAID["text"]},
            {"text": ""},
            deltas("text", "text", SAID["text"]),
        ),
    ]
    for name, given in CALLS:
        use = {"type": "tool_use", "id": f"call_{name}", "name": name, "input": given}
        blocks.append((use, {"input": {}}, deltas("input_json", "partial_json", json.dumps(given))))
    begun = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": []}
    begun |= {"stop_reason": None, "usage": {"input_tokens": 3, "output_tokens": 0}}
    events = [{"type": "message_start", "message": begun}, {"type": "ping"}]
    for index, (block, empty, pieces) in enumerate(blocks):
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            *({"type": "content_block_delta", "index": index, "delta": d} for d in pieces),
            {"type": "content_block_stop", "index": index},
        ]
    stop = {"stop_reason": "tool_use"}
    events += [
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 9}},
        {"type": "message_stop"},
    ]
    whole = {"content": [b[0] for b in blocks], "usage": {"input_tokens": 3, "output_tokens": 9}}
    body = {"model": "m", "messages": HELLO, "temperature": 0, "max_tokens": 64}
    return Route("/v1/messages", messages, body, begun | stop | whole, events)


def _responses():
    thought = {"type": "reasoning_text", "text": SAID["reasoning"]}
    text = {"type": "output_text", "text": SAID["text"], "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "content": [text]}
    items = [{"type": "reasoning", "id": "rs_1", "summary": [], "content": [thought]}, message]
    for name, given in CALLS:
        call = {"type": "function_call", "id": f"fc_{name}", "call_id": f"call_{name}"}
        items.append(call | {"name": name, "arguments": json.dumps(given)})
    document = {"id": "resp_1", "object": "response", "status": "completed", "error": None}
    document |= {"output": items, "usage": {"input_tokens": 3, "output_tokens": 9}}
    place = {"output_index": 1, "content_index": 0, "item_id": "msg_1", "logprobs": []}
    steps = [
        ("created", {"response": document | {"status": "in_progress", "output": []}}),
        ("output_item.added", {"output_index": 0, "item": items[0]}),
        ("output_item.added", {"output_index": 1, "item": message | {"content": []}}),
        ("content_part.added", place | {"part": text | {"text": ""}}),
        *(("output_text.delta", place | {"delta": piece}) for piece in _halves(SAID["text"])),
        *(("output_item.added", {"output_index": n, "item": items[n]}) for n in (2, 3)),
        ("completed", {"response": document}),
    ]
    events = [
        {"type": f"response.{kind}", "sequence_number": number} | rest
        for number, (kind, rest) in enumerate(steps)
    ]
    body = {"model": "m", "input": "Hello", "temperature": 0}
    return Route("/v1/responses", responses, body, document, events)


OLLAMA, MESSAGES, RESPONSES = _ollama(), _messages(), _responses()
