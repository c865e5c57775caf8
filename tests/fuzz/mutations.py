"""Seeded damage to documents and bytes. FUZZ_ROUNDS and FUZZ_SEED set the run."""

import copy
import os
from random import Random

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1500))
SEED = int(os.environ.get("FUZZ_SEED", 1))

VALUES = [
    *(None, True, False, 0, 1, -1, 2, 0.0, 1.0, 0.5, -0.5, 1e308, 2**64, 2**64 + 1, 10**400),
    *("", "0", "stop", "length", "a\ud800", "\x00\n", "data:,", "http://a/b", "é" * 40),
    *([], [[]], [0], ["a", "b"], [[1], [2]], [None], [{}], {}, {"a": 1}, {"type": []}, {"": {}}),
]
NAMES = [
    *("stream", "stream_options", "parameters", "options", "sampling_params", "model", "seed"),
    *("temperature", "top_k", "top_p", "samplers", "n", "best_of", "echo", "logprobs", "prompt"),
    *("messages", "inputs", "input", "text", "system", "tools", "extra_params", "image_data"),
    *("choices", "index", "delta", "tool_calls", "usage", "details", "error", "type", "content"),
]


def rounds(name, share=1.0):
    """A generator of its own for each round, so that a failure can be run alone."""
    return (Random(f"{SEED} {name} {number}") for number in range(int(ROUNDS * share)))


def mutated(document, random, times=None):
    document = copy.deepcopy(document)
    for _ in range(times or random.randint(1, 3)):
        holder = random.choice(list(_containers(document)))
        places = list(holder) if isinstance(holder, dict) else list(range(len(holder)))
        value, draw = copy.deepcopy(random.choice(VALUES)), random.random()
        if places and draw < 0.6:
            holder[random.choice(places)] = value
        elif places and draw < 0.75:
            del holder[random.choice(places)]
        elif isinstance(holder, dict):
            holder[random.choice(NAMES)] = value
        else:
            holder.append(value)
    return document


def damaged(data, random):
    for _ in range(random.randint(1, 3)):
        at = random.randint(0, len(data))
        start = random.randint(0, len(data))
        filler = random.choice(
            [b"", random.randbytes(2), b"\n", b'"', b"[", data[start : start + 30]]
        )
        data = data[:at] + filler + data[at + random.choice([0, 1, 5, len(data)]) :]
    return data


def _containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from _containers(child)
