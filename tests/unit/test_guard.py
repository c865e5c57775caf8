import json
import math
import random
from pathlib import Path
from statistics import mean

import pytest

from detproxy.answers import guard
from detproxy.answers.guard import Doubt
from detproxy.dialects import forms
from detproxy.dialects.answer import Answer, Choice, Reply, Token
from detproxy.dialects.openai import CHAT, COMPLETIONS
from detproxy.dialects.tgi import GENERATE

DATA = Path(__file__).parents[1] / "data"
LOGPROB_CASES = [
    case
    for name in ("logprob-faults.json", "logprob-faults-2.json")
    for case in json.loads((DATA / name).read_text())
]
DIALECTS = {"chat": CHAT, "completions": COMPLETIONS, "generate": GENERATE}
PROSE = "Glaciers form where more snow falls each winter than melts in summer. "


def answer(text, finish="length", count=0, **parts):
    return Answer([Choice(finish, text, **parts)], count)


@pytest.mark.parametrize("name", ["answers.jsonl", "answers-2.jsonl"])
def test_most_garbage_is_doubted_and_few_healthy_answers_are(name):
    doubted = {"garbage": [], "healthy": []}
    for row in map(json.loads, (DATA / name).read_text().splitlines()):
        sign = guard.doubt(answer(row["text"], row["finish_reason"]), row["prompt"])
        doubted[row["label"]].append(sign is not None)

    assert mean(doubted["garbage"]) >= 0.9
    assert mean(doubted["healthy"]) <= 0.15


@pytest.mark.parametrize("unit", ["!", "the ", "<unk>"])
def test_a_flood_is_found_wherever_it_starts(unit):
    prose = " ".join(f"Sample {n} weighed {n * n} grams." for n in range(99))
    assert guard.doubt(answer(prose, "stop"), "") is None
    for start in range(50):
        text = prose[:start] + (unit * 200)[:200] + prose[start:]
        assert guard.doubt(answer(text, "stop"), "") in (Doubt.FLOOD, Doubt.LOOP)


@pytest.mark.parametrize("start", ["", PROSE])
@pytest.mark.parametrize("pieces", ["il di che e la per un", "4 17 0 8 . , 5", "; : ( ) ? ! -"])
def test_a_few_pieces_in_no_order_are_soup_whatever_they_are(start, pieces):
    soup = " ".join(random.Random(1).choices(pieces.split(), k=150))
    assert guard.doubt(answer(start + soup, "stop"), "") is Doubt.SOUP


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_short_answers_and_counted_words_are_not_doubted(finish):
    for count in range(1, 200):
        for text in (f"Answer number {count}.", " ".join(f"word{n}" for n in range(count))):
            assert guard.doubt(answer(text, finish), "") is None


@pytest.mark.parametrize(
    "texts",
    [
        ["Use", "<br><br>", "here"],
        [" ax", " aby", " abcz", " abcdw", " abcdev", " abcdefu"],
        [f" inter{letter}" for letter in "abcdefghij"],
    ],
)
def test_odd_tokens_are_junk_only_if_the_prompt_lacks_them(texts):
    scored = answer("", prompt_tokens=[Token(n, text, -1.0) for n, text in enumerate(texts)])

    assert not guard.has_corrupt_logprobs(scored, "".join(texts))
    assert guard.has_corrupt_logprobs(scored, "Name a red fruit.")


@pytest.mark.parametrize("case", LOGPROB_CASES, ids=lambda case: case["name"])
def test_junk_prefixes_are_told_from_their_look_alikes(case):
    dialect = DIALECTS[case.get("dialect", "completions")]
    read = forms.read(dialect, Reply(200, (), json.dumps(case["response"]).encode()))
    prompt = dialect.prompt_text(case["request"])

    assert guard.has_corrupt_logprobs(read, prompt) == (case["label"] == "corrupt")
    assert guard.doubt(read, prompt) is None


@pytest.mark.parametrize(
    ("value", "corrupt"),
    [(math.nan, True), (0.5, True), (math.inf, True), (1e-6, False), (-math.inf, False)],
)
def test_a_logprob_is_a_number_up_to_zero(value, corrupt):
    chosen = Choice("stop", "a", tokens=[Token(1, "a", value)])
    other = Choice("stop", "a", tokens=[Token(1, "a", -1.0, [("b", value)])])

    assert guard.has_corrupt_logprobs(Answer([chosen], 1), "") == corrupt
    assert guard.has_corrupt_logprobs(Answer([other], 1), "") == corrupt


@pytest.mark.parametrize(
    ("suspect", "sign"),
    [
        (answer(""), Doubt.EMPTY),
        (answer("You" + "!" * 99), Doubt.FLOOD),
        (answer(PROSE + "=" * 900 + " Done.", "stop"), Doubt.FLOOD),
        (answer("", reasoning="Wait, let me check that again. " * 9), Doubt.LOOP),
        (answer("", tool_calls=[("f", '{"a":' + " \n\t" * 50)]), Doubt.FLOOD),
        (answer("".join(f"{n}. It is a good idea to rest.\n" for n in range(30))), Doubt.LOOP),
        (answer(PROSE + "It is very cold there. " * 6, "stop"), Doubt.LOOP),
        (answer("".join(f'{{"id": {n}, "name": "glacier"}}, ' for n in range(30))), Doubt.LOOP),
        (answer("Sure", count=500), Doubt.HIDDEN_FLOOD),
        (answer("Hi", tokens=[Token(0, "<pad>", -1, (), True)] * 20), Doubt.HIDDEN_FLOOD),
        (answer(PROSE, tokens=[Token(n, "w", -8) for n in range(20)]), Doubt.SALAD),
    ],
)
def test_each_part_of_an_answer_can_give_it_away(suspect, sign):
    assert guard.doubt(suspect, "Tell me about ice.") is sign


def test_a_prompt_that_is_echoed_is_not_judged():
    prompt = "-" * 400
    assert guard.doubt(answer(prompt + "-"), prompt) is None
    assert guard.doubt(answer(prompt + "-"), "Draw.") is Doubt.FLOOD
