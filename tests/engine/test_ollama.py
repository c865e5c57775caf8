"""The `ollama`, `openai` and `anthropic` clients, through the proxy, on real Ollama."""

from functools import partial

import pytest
from ollama import ResponseError

from tests.engine.questions import (
    GREEDY,
    MESSAGES_QUESTION,
    MESSAGES_TOOL_QUESTION,
    RESPONSES_QUESTION,
    RESPONSES_TOOL_QUESTION,
    TOOL_QUESTION,
    user,
)
from tests.engine.servers import ollama_server
from tests.engine.test_openai_client import chat, complete
from tests.support.libraries import embeddings, messages, ollama_native, responses

MODEL = GREEDY["model"]
NATIVE = {"model": MODEL, "options": {"temperature": 0, "num_predict": 4}}
STORY = NATIVE | {"prompt": "Once upon a time"}
# Ollama cannot be told to call a tool, so the prompt ends in examples of the call.
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>'
TURN = f"<|im_start|>user\nWeather?<|im_end|>\n<|im_start|>assistant\n{CALL}<|im_end|>\n"
TEMPLATE = (
    "{{ if .Tools }}" + TURN * 2 + "<|im_start|>user\nWeather?<|im_end|>\n"
    "{{ else }}{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    '{{ if .ToolCalls }}<tool_call>{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", '
    '"arguments": {{ .Function.Arguments }}}{{ end }}</tool_call>{{ end }}<|im_end|>\n'
    "{{ end }}{{ end }}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        server.create(MODEL, f'TEMPLATE """{TEMPLATE}"""')
        yield server


@pytest.mark.parametrize(
    "body", [STORY, NATIVE | {"messages": user("Name three colours.")}], ids=["generate", "chat"]
)
async def test_one_native_pin_serves_both_forms_with_logprobs(proxy, pinned_and_replayed, body):
    ask = partial(ollama_native, proxy, body | {"logprobs": True, "top_logprobs": 2})

    answer = await pinned_and_replayed(proxy, ask)

    assert (answer["tokens"], answer["finish"]) == (4, "length")
    assert "".join(token.token for token in answer["logprobs"]) == answer["text"] != ""


@pytest.mark.parametrize(
    ("ask", "body"),
    [(messages, MESSAGES_QUESTION), (responses, RESPONSES_QUESTION)],
    ids=["messages", "responses"],
)
async def test_one_pin_serves_both_forms(proxy, pinned_and_replayed, ask, body):
    answer = await pinned_and_replayed(proxy, partial(ask, proxy, body))

    assert answer["text"]
    assert answer["tokens"] == 4


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # said of the whole route
async def test_one_completion_pin_serves_both_forms(proxy, openai_at, pinned_and_replayed):
    body = GREEDY | {"prompt": "Once upon a time", "max_tokens": 4}

    answer = await pinned_and_replayed(proxy, partial(complete, openai_at(proxy), body))

    assert answer["text"]
    assert (answer["tokens"], answer["finish"]) == (4, "length")


NATIVE_TOOL_QUESTION = {
    "model": MODEL,
    "messages": user("Weather?"),
    "tools": TOOL_QUESTION["tools"],
    "options": {"temperature": 0, "num_predict": 64},
}


@pytest.mark.parametrize(
    ("ask", "body"),
    [
        (ollama_native, NATIVE_TOOL_QUESTION),
        (messages, MESSAGES_TOOL_QUESTION),
        (responses, RESPONSES_TOOL_QUESTION),
    ],
    ids=["native", "messages", "responses"],
)
async def test_a_tool_call_is_kept_in_both_forms(proxy, pinned_and_replayed, ask, body):
    answer = await pinned_and_replayed(proxy, partial(ask, proxy, body))

    assert [(name, list(given)) for name, given in answer["calls"]] == [("weather", ["city"])]


async def test_an_openai_tool_call_is_kept_in_both_forms(proxy, openai_at, pinned_and_replayed):
    async def ask(stream):
        (choice,) = await chat(openai_at(proxy), TOOL_QUESTION, stream)
        return choice | {"role": None}  # Ollama repeats it in each chunk, and the client joins them

    choice = await pinned_and_replayed(proxy, ask)

    assert [(name, list(given)) for _, name, given in choice["calls"]] == [("weather", ["city"])]


async def test_a_run_of_one_token_that_ollama_stops_without_an_ending_is_not_pinned(proxy):
    options = {"temperature": 0, "num_predict": 48}
    zeros = {"type": "string", "enum": ["0" * 40]}  # each digit is a token
    body = NATIVE | {"messages": user("Say zero."), "format": zeros, "options": options}

    answer = await ollama_native(proxy, body, stream=True)

    assert (set(answer["text"]), answer["finish"]) == ({'"', "0"}, None)
    await proxy.until("requests_total", 1, outcome="unpinned")


async def test_a_tag_that_is_made_anew_gets_no_old_pin(engine, start_proxy):
    async def ask(system):
        engine.create("remade", f"SYSTEM {system}")
        proxy = await start_proxy(engine)
        return await proxy.post(STORY, "/api/generate", model="Remade", stream=False)

    first, same, other = await ask("Be brief."), await ask("Be brief."), await ask("Be kind.")

    assert (same.cache_status, same.body) == ("hit", first.body)
    assert other.cache_status == "fwd=miss; stored"


async def test_an_unknown_model_gets_the_engines_own_error(proxy):
    with pytest.raises(ResponseError, match="'absent' not found"):
        await ollama_native(proxy, STORY | {"model": "absent"}, stream=True)


async def test_embeddings_are_pinned_on_request(proxy):
    ask = partial(embeddings, proxy, {"model": MODEL, "input": ["One", "Two"]})

    pinned = await ask({"X-Determinism": "pin"})

    assert len(pinned) == 2
    assert await ask({"X-Determinism": "pin"}) == pinned
    await proxy.until("requests_total", 1, outcome="hit")
