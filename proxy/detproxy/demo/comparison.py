"""The same greedy requests, sent straight to an engine and through the proxy."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable

from detproxy.divergence.asker import Asker
from detproxy.tasks import together

PROMPTS = (
    "What is the capital of France, and why is it famous?",
    "Explain how a hash table works.",
    "Write an email asking my manager for a day off.",
    "Write code to implement the merge sort algorithm.",
)
REPEATS = 8
CALLERS = 6
_TOKENS = 64

Tally = dict[str, Counter[str]]


async def tally(asker: Asker, on_answer: Callable[[], object]) -> Tally:
    """How often each prompt got each answer, among callers who come and go."""
    answers: Tally = {prompt: Counter() for prompt in PROMPTS}
    order = random.Random(0)
    waiting = order.sample(PROMPTS * REPEATS, len(PROMPTS) * REPEATS)

    async def caller() -> None:
        while waiting:
            prompt = waiting.pop()
            await asyncio.sleep(order.uniform(0, 0.15))
            answer = await asker.ask(asker.question(prompt, _TOKENS))
            answers[prompt][answer.choices[0].text] += 1
            on_answer()

    await together(caller() for _ in range(CALLERS))
    return answers
