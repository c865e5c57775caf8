"""The real engines that `make test-engine` sets up, each on a free loopback port."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from tempfile import NamedTemporaryFile

TOOLS = Path(__file__).parents[2] / ".tools"
LLAMACPP, OLLAMA, MODEL = TOOLS / "bin/llama-server", TOOLS / "bin/ollama", TOOLS / "smol.gguf"
SOLO = ("--parallel", 1, "--no-cache-prompt", "--cache-ram", 0)
# With a KV cache for each slot, other requests in the batch were not seen to change an answer.
BATCHING = ("--kv-unified",)


@dataclass(frozen=True)
class LlamaServer:
    url: str


@dataclass(frozen=True)
class OllamaServer:
    url: str
    env: dict

    def create(self, name, *instructions):
        """Gives the model a name, with these lines in its Modelfile."""
        file = Path(self.env["HOME"]) / "Modelfile"
        file.write_text("\n".join([f'FROM "{MODEL}"', "PARAMETER num_thread 1", *instructions]))
        command = [OLLAMA, "create", name, "-f", file]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


@contextmanager
def llama_server(*flags):
    """Four slots and one thread, unless `flags` say otherwise."""
    port = _free_port()
    command = [LLAMACPP, "-m", MODEL, "--host", "127.0.0.1", "--port", port]
    with _serving([*command, "-np", 4, "-c", 4096, "-t", 1, *flags], port, "/health"):
        yield LlamaServer(f"http://127.0.0.1:{port}")


@contextmanager
def ollama_server(home):
    """With no models yet. It sees nothing of the user's own Ollama, and does not call out."""
    port = _free_port()
    env = {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": "1024",
    }
    with _serving([OLLAMA, "serve"], port, "/", env):
        yield OllamaServer(f"http://127.0.0.1:{port}", env)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def _serving(command, port, health, env=None):
    assert command[0].exists() and MODEL.exists(), "make test-engine sets up engines and the model"
    with (
        NamedTemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=env) as process,
    ):
        try:
            deadline = time.monotonic() + 50
            while not _healthy(port, health):
                starting = process.poll() is None and time.monotonic() < deadline
                assert starting, f"{command[0].name} did not start:\n{Path(log.name).read_text()}"
                time.sleep(0.1)
            yield
        finally:
            process.terminate()  # which lets Ollama stop its runners


def _healthy(port, path):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        with suppress(OSError):
            connection.request("GET", path)
            return connection.getresponse().status == 200
        return False
    finally:
        connection.close()
