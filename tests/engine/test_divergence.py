"""Distinct answers per prompt under concurrent load, direct and proxied."""

import asyncio
import random

import pytest

from tests.engine.questions import GREEDY, PROMPTS, user

REPEATS, CALLERS, TOKENS = 8, 6, 64


async def distinct_answers(client):
    """Every other caller streams."""
    queue = list(PROMPTS * REPEATS)
    random.Random(0).shuffle(queue)
    answers = {prompt: set() for prompt in PROMPTS}

    async def caller(stream):
        while queue:
            prompt = queue.pop()
            answer = await client.chat.completions.create(
                **GREEDY, messages=user(prompt), max_tokens=TOKENS, stream=stream
            )
            if stream:
                text = "".join([part.choices[0].delta.content or "" async for part in answer])
            else:
                text = answer.choices[0].message.content
            assert text
            answers[prompt].add(text)

    await asyncio.gather(*(caller(stream=n % 2 == 1) for n in range(CALLERS)))
    return {prompt: len(texts) for prompt, texts in answers.items()}


@pytest.mark.timeout(300)
async def test_each_prompt_has_one_answer_under_load(engine, proxy, openai_at, capsys):
    direct = await distinct_answers(openai_at(engine))
    proxied = await distinct_answers(openai_at(proxy))

    # How far the engine diverges depends on the CPU and on timing, so that is only reported.
    with capsys.disabled():
        print(f"\nDistinct answers in {REPEATS} tries, {CALLERS} callers at once, {TOKENS} tokens")
        print(f"{'Prompt':55} Direct  Proxied")
        for prompt in PROMPTS:
            print(f"{prompt:55} {direct[prompt]:6} {proxied[prompt]:8}")
    assert proxied == dict.fromkeys(PROMPTS, 1)
    assert await proxy.requests("miss") == len(PROMPTS)
    assert await proxy.requests("unpinned") == 0
