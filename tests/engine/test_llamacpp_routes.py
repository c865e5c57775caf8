"""`/completion`, `/v1/messages`, `/v1/responses` and `/v1/embeddings`, on real llama.cpp."""

from functools import partial

import pytest

from tests.engine.questions import (
    CITIES,
    MESSAGES_QUESTION,
    MESSAGES_TOOL_QUESTION,
    RESPONSES_QUESTION,
    RESPONSES_TOOL_QUESTION,
    WITH_TOOLS,
)
from tests.support.libraries import embeddings, messages, responses

STORY = {"prompt": "Once upon a time", "temperature": 0, "n_predict": 4}


async def complete(proxy, body, stream):
    result = await proxy.post(body, "/completion", stream=stream)
    parts = result.events if stream else [result.json]
    return {
        "text": "".join(part["content"] for part in parts),
        "ids": [token for part in parts for token in part["tokens"]],
        "logprobs": [token for part in parts for token in part.get("completion_probabilities", ())],
        "timings": parts[-1]["timings"],
        "finish": parts[-1]["stop_type"],
    }


async def test_one_native_pin_serves_both_forms(proxy, pinned_and_replayed):
    body = STORY | {"n_probs": 2, "return_tokens": True}

    answer = await pinned_and_replayed(proxy, partial(complete, proxy, body))

    assert (len(answer["ids"]), answer["finish"]) == (4, "limit")
    assert [token["id"] for token in answer["logprobs"]] == answer["ids"]


async def test_token_ids_go_only_to_callers_that_the_engine_would_give_them(proxy):
    pinned, streamed = await complete(proxy, STORY, False), await complete(proxy, STORY, True)

    assert (pinned["ids"], len(streamed["ids"])) == ([], 4)
    assert streamed["timings"] == pinned["timings"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [{"prompt": ["One", "Two"]}, {"n_cmpl": 2}, {"response_fields": ["content", "stop_type"]}],
    ids=str,
)
async def test_a_reshaped_native_answer_is_replayed_in_its_own_form(proxy, fields, stream):
    first = await proxy.post(STORY | fields, "/completion", stream=stream)
    second = await proxy.post(STORY | fields, "/completion", stream=stream)

    assert (second.cache_status, second.body) == ("hit", first.body)


async def test_one_messages_pin_serves_both_forms(proxy, pinned_and_replayed):
    answer = await pinned_and_replayed(proxy, partial(messages, proxy, MESSAGES_QUESTION))

    assert answer["text"]
    assert (answer["tokens"], answer["finish"]) == (4, "max_tokens")


async def test_one_responses_pin_serves_both_forms(proxy, pinned_and_replayed):
    # llama.cpp's own stream lacks the indexes that the client's accumulator needs.
    ask = partial(responses, proxy, RESPONSES_QUESTION, accumulate=False)

    answer = await pinned_and_replayed(proxy, ask)

    assert answer["text"]
    assert answer["tokens"] == 4


async def test_the_accumulator_reads_a_stream_made_from_a_unary_response(proxy):
    pinned = await responses(proxy, RESPONSES_QUESTION, False)

    assert await responses(proxy, RESPONSES_QUESTION, True) == pinned


@pytest.mark.parametrize(
    ("ask", "body"),
    [(messages, MESSAGES_TOOL_QUESTION), (responses, RESPONSES_TOOL_QUESTION)],
    ids=["messages", "responses"],
)
async def test_a_tool_call_keeps_its_id_and_arguments(
    llamacpp, start_proxy, pinned_and_replayed, ask, body
):
    proxy = await start_proxy(llamacpp(*WITH_TOOLS))

    answer = await pinned_and_replayed(proxy, partial(ask, proxy, body))

    ((name, arguments),) = answer["calls"]
    assert (name, all(answer["call_ids"])) == ("weather", True)
    assert arguments["city"] in CITIES


@pytest.mark.parametrize("encoding", ["base64", "float"])
async def test_embeddings_are_pinned_on_request(llamacpp, start_proxy, encoding):
    proxy = await start_proxy(llamacpp("--embeddings", "--pooling", "mean"), determinism="pin")
    body = {"model": "smol.gguf", "input": ["One", "Two"], "encoding_format": encoding}

    pinned = await embeddings(proxy, body)

    assert len(pinned) == 2
    assert await embeddings(proxy, body) == pinned
    await proxy.until("requests_total", 1, outcome="hit")
