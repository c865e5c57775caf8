"""SageMaker's container routes, for an engine that lacks them."""

from detproxy.dialects.documents import parse_request
from detproxy.routing.router import Router
from detproxy.routing.transport import Call

ROUTES = ("/ping", "/invocations")
_BY_KEY = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/embeddings",
}


def as_engine_call(call: Call, router: Router) -> Call:
    engines = [backend.engine for backend in router.backends]
    if all(engine is None or "/invocations" in engine.routes for engine in engines):
        return call
    body = parse_request(call.body) or {}
    engine = router.choose(body.get("model")).backend.engine
    if engine is None or "/invocations" in engine.routes:
        return call
    if call.target == "/ping":
        return Call("GET", engine.health or engine.probes[0], call.headers)
    return call._replace(target=next((_BY_KEY[key] for key in _BY_KEY if key in body), call.target))
