"""What an application sees through each client library, alike for both forms.

Streams are put together by the library's own code, where it has any.
"""

import json

from anthropic import AsyncAnthropic
from ollama import AsyncClient
from openai import AsyncOpenAI


async def ollama_native(server, body, stream, headers=None):
    async with AsyncClient(server.url, headers=headers) as client:
        ask = client.chat if "messages" in body else client.generate
        answer = await ask(**body, stream=stream)
        parts = [part async for part in answer] if stream else [answer]
    said = [part.get("message", part) for part in parts]
    calls = [call.function for piece in said for call in piece.get("tool_calls") or ()]
    return {
        "id": parts[-1].created_at,
        "text": "".join(piece.get("content") or piece.get("response") or "" for piece in said),
        "reasoning": "".join(piece.thinking or "" for piece in said),
        "calls": [(call.name, call.arguments) for call in calls],
        "logprobs": [token for part in parts for token in part.logprobs or ()],
        "context": parts[-1].get("context"),
        "tokens": parts[-1].eval_count,
        "finish": parts[-1].done_reason,
    }


async def messages(server, body, stream, headers=None):
    options = {name: body[name] for name in ("model", "messages", "max_tokens")}
    options |= {"extra_body": body, "extra_headers": headers}
    async with AsyncAnthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        if stream:
            async with client.messages.stream(**options) as events:
                answer = await events.get_final_message()
        else:
            answer = await client.messages.create(**options)
    blocks = answer.content
    return {
        "id": answer.id,
        "text": "".join(b.text for b in blocks if b.type == "text"),
        "reasoning": "".join(b.thinking for b in blocks if b.type == "thinking"),
        "signatures": [b.signature for b in blocks if b.type == "thinking"],
        "calls": [(b.name, b.input) for b in blocks if b.type == "tool_use"],
        "call_ids": [b.id for b in blocks if b.type == "tool_use"],
        "prompt_tokens": answer.usage.input_tokens,
        "tokens": answer.usage.output_tokens,
        "finish": answer.stop_reason,
    }


async def responses(server, body, stream, headers=None, accumulate=True):
    async with openai_client(server, headers) as client:
        if stream:
            opened = (
                client.responses.stream(**body)
                if accumulate
                else await client.responses.create(**body, stream=True)
            )
            async with opened as live:
                events = [event async for event in live]
            answer = events[-1].response
            deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
            assert "".join(deltas) == answer.output_text
        else:
            answer = await client.responses.create(**body)
    thoughts = [item for item in answer.output if item.type == "reasoning"]
    calls = [item for item in answer.output if item.type == "function_call"]
    return {
        "id": answer.id,
        "text": answer.output_text,
        "reasoning": "".join(p.text for item in thoughts for p in item.content or item.summary),
        "calls": [(call.name, json.loads(call.arguments)) for call in calls],
        "call_ids": [call.call_id for call in calls],
        "tokens": answer.usage and answer.usage.output_tokens,
        "finish": answer.status,
    }


async def embeddings(server, body, headers=None):
    async with openai_client(server, headers) as client:
        return [item.embedding for item in (await client.embeddings.create(**body)).data]


def openai_client(server, headers):
    return AsyncOpenAI(
        base_url=f"{server.url}/v1", api_key="unused", max_retries=0, default_headers=headers
    )
