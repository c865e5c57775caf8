"""An engine's requests and replies, as SageMaker's one route spells them. No I/O."""

from contextlib import suppress
from dataclasses import dataclass, replace

from detproxy.dialects.answer import Headers, Reply
from detproxy.dialects.base import Dialect
from detproxy.dialects.documents import Json, parse_answer, parse_request, serialise
from detproxy.dialects.tgi import Generate
from detproxy.engines.base import Engine
from detproxy.routing.transport import Call

INVOCATIONS = "/invocations"
# What that route stands for, by a field of the body, where an engine lacks it.
ROUTE_BY_FIELD = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/embeddings",
}
_JSON: Headers = (("Content-Type", "application/json"),)


@dataclass(frozen=True)
class Invocation:
    call: Call
    stream: Dialect | None  # the dialect, if the reply is to be a stream
    unlist: bool  # whether the caller expects the answer outside its list of one

    def engine_reply(self, reply: Reply) -> Reply:
        if reply.status == 403:
            # AWS quotes the request that it expected, session token included.
            kind = reply.header("x-amzn-errortype").partition(":")[0] or "Forbidden"
            return refusal(403, f"SageMaker refused the proxy's AWS credentials ({kind})")
        if reply.status == 424:
            return _unwrapped(reply)
        return _unlisted(reply) if self.unlist and reply.status == 200 else reply


def invocation_of(call: Call, engine: Engine, endpoint: str) -> Invocation | None:
    """None if the container's `/invocations` cannot serve this call."""
    body = parse_request(call.body) or {}
    dialect = engine.dialect(call.path, body)
    # TGI's `/generate` and `/generate_stream` are its `/` with other defaults.
    native = dialect if isinstance(dialect, Generate) and not dialect.listed else None
    if call.method != "POST" or not (native or _is_served(call.path, dialect, engine)):
        return None
    stream = dialect if dialect and dialect.form(body).stream else None
    action = "invocations-response-stream" if stream else "invocations"
    headers = _passed_on(call.headers, stream=bool(stream))
    data = serialise(_for_root(body, native)) if native and body else call.body
    target = f"/endpoints/{endpoint}/{action}"
    return Invocation(Call("POST", target, headers, data), stream, unlist=bool(native))


def refusal(status: int, why: str) -> Reply:
    return Reply(status, _JSON, serialise({"error": f"detproxy: {why}"}))


def _is_served(path: str, dialect: Dialect | None, engine: Engine) -> bool:
    if served := engine.dialects(INVOCATIONS):
        return path == INVOCATIONS or dialect in served
    return path in (INVOCATIONS, *ROUTE_BY_FIELD.values())


def _passed_on(headers: Headers, *, stream: bool) -> Headers:
    """Only those that SageMaker takes. The caller's credentials mean nothing to it."""
    kept = {"content-type": "application/json"}
    for spelling, value in headers:
        name = spelling.lower()
        if name == "accept" and stream:
            kept["x-amzn-sagemaker-accept"] = value
        elif name in ("accept", "content-type") or name.startswith("x-amzn-sagemaker-"):
            kept[name] = value
    return tuple(kept.items())


def _for_root(body: Json, dialect: Generate) -> Json:
    # Stating any parameter turns off the sampling that their absence implies.
    options = body.get("parameters", {"do_sample": dialect.samples_by_default})
    if isinstance(options, dict) and options.get("return_full_text") is None:
        options = options | {"return_full_text": False}
    return body | {"parameters": options, "stream": dialect.form(body).stream}


def _unlisted(reply: Reply) -> Reply:
    with suppress(ValueError):
        match parse_answer(reply.body):
            case [answer]:
                return replace(reply, body=serialise(answer))
    return reply


def _unwrapped(reply: Reply) -> Reply:
    """The engine's own error, out of the `ModelError` that hides it."""
    with suppress(ValueError):
        match parse_answer(reply.body):
            case {"OriginalStatusCode": int(status), **rest} if 400 <= status < 600:
                return Reply(status, _JSON, str(rest.get("OriginalMessage") or "").encode())
    return reply
