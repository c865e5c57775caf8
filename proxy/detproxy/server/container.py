"""SageMaker's container routes, for an engine that lacks them."""

from detproxy.dialects.documents import parse_request
from detproxy.routing.invocations import INVOCATIONS, ROUTE_BY_FIELD
from detproxy.routing.router import Router
from detproxy.routing.transport import Call

ROUTES = ("/ping", INVOCATIONS)


def as_engine_call(call: Call, router: Router) -> Call:
    engines = [backend.engine for backend in router.backends]
    if all(engine is None or INVOCATIONS in engine.routes for engine in engines):
        return call
    body = parse_request(call.body) or {}
    engine = router.choose(body.get("model")).backend.engine
    if engine is None or INVOCATIONS in engine.routes:
        return call
    if call.target == "/ping":
        return Call("GET", engine.health or engine.probes[0], call.headers)
    routes = (route for field, route in ROUTE_BY_FIELD.items() if field in body)
    return call._replace(target=next(routes, call.target))
