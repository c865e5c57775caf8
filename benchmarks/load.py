"""Greedy chat requests, and wrk to send them."""

import json
import subprocess
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile

from benchmarks.machine import Void, cores, on_core
from benchmarks.origin import MODEL

PATH = "/v1/chat/completions"
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer bench"}
CONNECTIONS = 32


def chat_bodies(count: int, prompt_bytes: int, **fields: object) -> list[bytes]:
    """Prompts differ only at the end, as they do after a shared preamble."""
    prompts = [f" {number}".rjust(prompt_bytes, "x") for number in range(count)]
    return [
        json.dumps(
            {"model": MODEL, "messages": [{"role": "user", "content": prompt}], "temperature": 0}
            | fields
        ).encode()
        for prompt in prompts
    ]


def requests_a_second(url: str, bodies: list[bytes], seconds: int) -> float:
    script = Path(__file__).with_name("load.lua")
    with NamedTemporaryFile() as file:
        Path(file.name).write_bytes(b"\n".join(bodies))
        command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}", "-s", script, url + PATH]
        command += ["--", file.name, *chain(*HEADERS.items())]
        wrk = subprocess.run(on_core(cores()[1], *command), capture_output=True, text=True)
    if wrk.returncode:
        raise Void(f"wrk failed: {wrk.stdout}{wrk.stderr}")
    requests, microseconds, errors = map(int, wrk.stdout.splitlines()[-1].split())
    if errors or not requests:
        raise Void(f"{errors} errors and {requests} responses from {url}")
    return requests / microseconds * 1e6


class Turns:
    """Loads that take turns, a second each, so that drift in the machine falls on all alike."""

    def __init__(self, loads: Mapping[str, tuple[str, list[bytes]]], rounds: int) -> None:
        self._rounds = [
            {name: requests_a_second(*load, seconds=1) for name, load in loads.items()}
            for _ in range(rounds)
        ]

    def rate(self, name: str) -> float:
        return median(rates[name] for rates in self._rounds)

    def ratio(self, name: str, other: str) -> float:
        return median(rates[name] / rates[other] for rates in self._rounds)
