"""Whether a request is pinnable, by the engine's own rules."""

from collections.abc import Container

from detproxy.dialects.base import Dialect
from detproxy.dialects.documents import Json
from detproxy.engines.base import Decoding, Engine
from detproxy.reasons import Bypass


def classify(
    engine: Engine, dialect: Dialect, body: Json, headers: Container[str], defaults: Json
) -> Decoding | Bypass:
    """How the engine would decode the request, unless something rules a pin out altogether."""
    # Engines differ on whether "true" or 1 streams, so the form would be a guess.
    if not isinstance(body.get("stream"), bool | None):
        return Bypass.UNPARSEABLE
    if any(name in headers for name in engine.state_headers):
        return Bypass.STATEFUL
    return engine.obstacle(dialect, body) or engine.decoding(dialect, body, defaults)
