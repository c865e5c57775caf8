"""The real llama-server that `make test-engine` sets up, on a free loopback port."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from tempfile import NamedTemporaryFile

TOOLS = Path(__file__).parents[2] / ".tools"
PROGRAM, MODEL = TOOLS / "bin/llama-server", TOOLS / "smol.gguf"
SOLO = ("--parallel", 1, "--no-cache-prompt", "--cache-ram", 0)
# With a KV cache for each slot, other requests in the batch were not seen to change an answer.
BATCHING = ("--kv-unified",)


@dataclass(frozen=True)
class LlamaServer:
    url: str
    model: str = MODEL.name


@contextmanager
def llama_server(*flags):
    """Four slots and one thread, unless `flags` say otherwise."""
    assert PROGRAM.exists() and MODEL.exists(), "make test-engine sets up the engine and the model"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PROGRAM, "-m", MODEL, "--host", "127.0.0.1", "--port", port]
    command += ["-np", 4, "-c", 4096, "-t", 1, *flags]
    with (
        NamedTemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + 50
            while not _healthy(port):
                starting = process.poll() is None and time.monotonic() < deadline
                assert starting, f"llama-server did not start:\n{Path(log.name).read_text()}"
                time.sleep(0.1)
            yield LlamaServer(f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def _healthy(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        with suppress(OSError):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False
    finally:
        connection.close()
