"""`detproxy run`, with and without an engine."""

import asyncio
import json
import shlex
import shutil
import signal
import sys
from subprocess import PIPE

import pytest

from tests.support.process import COMMAND, detproxy
from tests.support.wire import CHAT

# Prints the status and body that each of its arguments gets. One that begins with / is a GET.
ASKING = """
import json, os, sys, urllib.error, urllib.request
for text in sys.argv[1:]:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.getpid()}"}
    url, data = os.environ["OPENAI_BASE_URL"] + "/chat/completions", text.encode()
    if text.startswith("/"):
        url, data = os.environ["DETPROXY_URL"] + text, None
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, data, headers))
    except urllib.error.HTTPError as error:
        reply = error
    print(reply.status, reply.read().decode())
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "ask.py").write_text(ASKING)

    def run(*flags, ask=(CHAT,)):
        texts = [body if isinstance(body, str) else json.dumps(body) for body in ask]
        command = sys.executable, tmp_path / "ask.py", *texts
        return detproxy(
            "run", "--store", "sqlite:///eval.pins", *flags, "--", *command, cwd=tmp_path
        )

    return run


async def test_a_run_is_replayed_from_its_one_file_by_the_command_that_it_prints(
    engine, run, tmp_path
):
    first = await run("--upstream", engine.url, ask=[CHAT, CHAT])
    await engine.stop()

    assert first.returncode == 0
    assert "1 hits, 1 new pins, 0 unpinned, 0 relayed" in first.stderr
    assert [path.name for path in tmp_path.glob("eval.pins*")] == ["eval.pins"]
    (elsewhere := tmp_path / "elsewhere").mkdir()
    before = shutil.copy(tmp_path / "eval.pins", elsewhere / "eval.pins").read_bytes()
    _, *printed = shlex.split(first.stderr.partition("with no engine: ")[2])
    frozen = await detproxy(*printed, cwd=elsewhere)
    assert (frozen.returncode, frozen.stdout) == (0, first.stdout)
    assert [path.read_bytes() for path in elsewhere.iterdir()] == [before]

    flags = "--frozen", "--engine", "vllm", "--revision", "/models/v1"
    other_path = await run(*flags, ask=["/v1/models"])
    assert (other_path.returncode, other_path.stdout[:3]) == (0, "502")
    changed = await run(*flags, ask=[CHAT | {"max_tokens": 1}, CHAT | {"temperature": 1}])
    assert [line[:3] for line in changed.stdout.splitlines()] == ["412", "412"]
    assert (changed.returncode, "2 refused as no_pin" in changed.stderr) == (1, True)


async def test_the_printed_command_finds_a_redis_and_shows_no_password(engine, run, start_redis):
    redis = await start_redis(password="another")
    await redis.command("ACL SETUSER", "evals", "on", ">s3cret", "~run:*", "+@all")
    store = f"redis://evals:s3cret@127.0.0.1:{redis.port}?prefix=run&sentinel_password=s3cret"
    first = await run("--upstream", engine.url, "--store", store, "--ttl", "1s")

    assert "s3cret" not in first.stderr
    assert "no use for --ttl" in first.stderr
    _, *printed = shlex.split(first.stderr.partition("with no engine: ")[2])
    frozen = await detproxy(*printed, env={"DETPROXY_STORE_PASSWORD": "s3cret"})
    assert (frozen.returncode, frozen.stdout) == (0, first.stdout)


async def test_an_unpinned_answer_fails_the_run_and_a_sampled_one_does_not(engine, run):
    sampled = await run("--upstream", engine.url, ask=[CHAT | {"temperature": 1}])
    assert (sampled.returncode, "1 relayed as sampled" in sampled.stderr) == (0, True)

    engine.script = lambda call: call.finish("Cut sh", reason="abort")
    broken = await run("--upstream", engine.url)
    assert (broken.returncode, "1 unpinned as unfinished" in broken.stderr) == (1, True)


async def test_signals_and_the_exit_status_are_passed_on(engine):
    child = (
        "import signal, sys; signal.signal(15, lambda *_: sys.exit(7)); print(flush=True); input()"
    )
    process = await asyncio.create_subprocess_exec(
        *(*COMMAND, "run", "--upstream", engine.url, sys.executable, "-c", child),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
    )
    await process.stdout.readline()
    process.send_signal(signal.SIGTERM)

    assert await process.wait() == 7
    await process.communicate()


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("--upstream {url} -- no-such-command", 127, "no-such-command: no such command"),
        (
            "--frozen --engine vllm --revision r --store sqlite:///gone -- true",
            2,
            "gone does not exist",
        ),
        ("--frozen -- true", 2, "give both --engine and --revision"),
        ("--upstream {url} --store memory:// -- true", 2, "connection refused"),
    ],
)
async def test_a_run_that_cannot_begin_says_why(engine, tmp_path, arguments, status, cause):
    await engine.stop()
    done = await detproxy("run", *arguments.format(url=engine.url).split(), cwd=tmp_path)

    assert (done.returncode, cause in done.stderr.splitlines()[-1]) == (status, True)
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.glob("gone*"))
