"""The `openai` client, through the proxy, on real llama.cpp."""

import json
from functools import partial
from math import inf

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.engine.questions import (
    CITIES,
    GREEDY,
    QUESTION,
    SCHEMA_QUESTION,
    TOOL_QUESTION,
    WITH_TOOLS,
)

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


async def chat(client, body, stream):
    """What an application sees. A stream is put together by the client library's own code."""
    if stream:
        state = ChatCompletionStreamState()
        chunks = [c async for c in await client.chat.completions.create(**body, **WITH_USAGE)]
        # llama.cpp may begin with any choice, and the client must meet them in order.
        for chunk in sorted(chunks, key=lambda c: c.choices[0].index if c.choices else inf):
            state.handle_chunk(chunk)
        answer = state.current_completion_snapshot
    else:
        answer = await client.chat.completions.create(**body)
    return [
        {
            "id": answer.id,
            "tokens": answer.usage.completion_tokens,
            "role": choice.message.role,
            "text": choice.message.content or "",
            "calls": [
                (call.id, call.function.name, json.loads(call.function.arguments))
                for call in choice.message.tool_calls or ()
            ],
            "logprobs": choice.logprobs and choice.logprobs.model_dump()["content"],
            "finish": choice.finish_reason,
        }
        for choice in answer.choices
    ]


async def complete(client, body, stream):
    if stream:
        parts = [part async for part in await client.completions.create(**body, **WITH_USAGE)]
    else:
        parts = [await client.completions.create(**body)]
    choices = [choice for part in parts for choice in part.choices]
    return {
        "id": parts[0].id,
        "tokens": parts[-1].usage.completion_tokens,
        "text": "".join(choice.text for choice in choices),
        "logprobs": [token for c in choices if c.logprobs for token in c.logprobs.content],
        "finish": choices[-1].finish_reason,
    }


async def test_one_chat_pin_serves_both_forms(proxy, openai_at, pinned_and_replayed):
    (choice,) = await pinned_and_replayed(proxy, partial(chat, openai_at(proxy), QUESTION))

    assert choice["text"]
    assert choice["role"] == "assistant"


async def test_chat_logprobs_cover_the_text_in_both_forms(proxy, openai_at, pinned_and_replayed):
    body = QUESTION | {"logprobs": True, "top_logprobs": 2}

    (choice,) = await pinned_and_replayed(proxy, partial(chat, openai_at(proxy), body))

    assert "".join(token["token"] for token in choice["logprobs"]) == choice["text"]
    assert {len(token["top_logprobs"]) for token in choice["logprobs"]} == {2}


async def test_two_choices_stay_apart(proxy, openai_at, pinned_and_replayed):
    body = QUESTION | {"n": 2}

    choices = await pinned_and_replayed(proxy, partial(chat, openai_at(proxy), body))

    assert [bool(choice["text"] and choice["finish"]) for choice in choices] == [True, True]


async def test_an_answer_keeps_to_its_json_schema(proxy, openai_at, pinned_and_replayed):
    (choice,) = await pinned_and_replayed(proxy, partial(chat, openai_at(proxy), SCHEMA_QUESTION))

    assert json.loads(choice["text"])["city"] in CITIES


async def test_a_tool_call_keeps_its_id_and_arguments(
    llamacpp, start_proxy, openai_at, pinned_and_replayed
):
    proxy = await start_proxy(llamacpp(*WITH_TOOLS))

    (choice,) = await pinned_and_replayed(proxy, partial(chat, openai_at(proxy), TOOL_QUESTION))

    ((call_id, name, arguments),) = choice["calls"]
    assert call_id
    assert (name, choice["finish"]) == ("weather", "tool_calls")
    assert arguments["city"] in CITIES


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # said of the whole route
@pytest.mark.parametrize(
    "prompt", ["Once upon a time", [6403, 1980, 253, 655]], ids=["text", "ids"]
)
async def test_one_completion_pin_serves_both_forms(proxy, openai_at, pinned_and_replayed, prompt):
    body = GREEDY | {"prompt": prompt, "max_tokens": 8, "logprobs": 2}

    answer = await pinned_and_replayed(proxy, partial(complete, openai_at(proxy), body))

    assert (answer["tokens"], answer["finish"]) == (8, "length")
    assert "".join(token["token"] for token in answer["logprobs"]) == answer["text"]


async def test_sampled_requests_reach_the_engine_every_time(proxy, openai_at):
    client, body = openai_at(proxy), QUESTION | {"temperature": 1}

    (first,), (second,) = await chat(client, body, False), await chat(client, body, True)

    assert first["id"] != second["id"]
    await proxy.until("requests_total", 2, outcome="bypass")


async def test_a_pin_does_not_let_a_wrong_api_key_in(llamacpp, start_proxy, openai_at):
    proxy = await start_proxy(llamacpp("--api-key", "right"), api_key="right")
    pinned = await chat(openai_at(proxy, "right"), QUESTION, False)

    with pytest.raises(openai.AuthenticationError):
        await chat(openai_at(proxy, "wrong"), QUESTION, False)

    assert await chat(openai_at(proxy, "right"), QUESTION, True) == pinned
    await proxy.until("requests_total", 1, outcome="hit")
