"""A bare aiohttp server with one fixed answer: the engine, and the most that aiohttp can do.

Usage: python -m benchmarks.origin PORT
"""

import asyncio
import json
import sys

import uvloop
from aiohttp import web

MODEL = "bench"
MODELS = {"data": [{"id": MODEL, "object": "model"}]}
MESSAGE = {"role": "assistant", "content": " ".join(f"{n * n} and" for n in range(70))}
ANSWER = json.dumps(
    {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": MODEL,
        "choices": [{"index": 0, "message": MESSAGE, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 256, "completion_tokens": 128, "total_tokens": 384},
    }
).encode()


async def serve(port: int) -> None:
    calls = 0

    async def handle(request: web.BaseRequest) -> web.Response:
        nonlocal calls
        if request.method == "POST":
            calls += 1
            await request.read()
            return web.Response(body=ANSWER, content_type="application/json")
        if request.path == "/calls":
            return web.json_response(calls)
        return web.json_response(MODELS)

    runner = web.ServerRunner(web.Server(handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
