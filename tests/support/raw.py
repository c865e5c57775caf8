"""HTTP by hand, for what a client library would tidy up or refuse to send."""

import asyncio
from contextlib import asynccontextmanager

from yarl import URL


@asynccontextmanager
async def connection(url):
    reader, writer = await asyncio.open_connection(URL(url).host, URL(url).port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def head(line, *headers):
    return b"\r\n".join([line + b" HTTP/1.1", b"Host: proxy", *headers, b"", b""])


async def exchange(url, line, *headers, body=b""):
    """Every byte of the response to one request."""
    length = [b"Content-Length: %d" % len(body)] if body else []
    async with connection(url) as (reader, writer):
        writer.write(head(line, b"Connection: close", *headers, *length) + body)
        return await reader.read()
