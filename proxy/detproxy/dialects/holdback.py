"""Parting a stream, as it arrives, into what callers may see now and what waits for the commit."""

from detproxy.dialects.base import Dialect
from detproxy.dialects.forms import ending_of

_OVERLAP = 2  # the end of a frame can straddle two chunks


class Holdback:
    """Lets whole frames through until the ending begins. It searches them, and parses none."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._ended = False
        self.held = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        held, dialect = self.held, self._dialect
        usual = not held and not self._ended and chunk.endswith(dialect.framing.end)
        if usual and not dialect.ending.search(chunk):
            return chunk
        searched = max(len(held) - _OVERLAP, 0)
        held += chunk
        if self._ended:
            return b""
        frames = bytes(held[: dialect.framing.whole(held, searched)])
        free = ending_of(dialect, frames)
        self._ended = free < len(frames)
        del held[:free]
        return frames[:free]

    def take(self) -> bytes:
        held = bytes(self.held)
        self.held.clear()
        return held
