"""A SageMaker real-time endpoint, made to look like the engine in its container."""

import asyncio
import os
from contextlib import closing, suppress
from dataclasses import replace

import botocore.session
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.eventstream import EventStreamBuffer, ParserError
from botocore.exceptions import BotoCoreError, ClientError

from detproxy.config import SettingsError
from detproxy.dialects.answer import Headers, Reply
from detproxy.dialects.base import Dialect
from detproxy.dialects.documents import Json, parse_answer, parse_request, serialise
from detproxy.engines.base import Engine
from detproxy.routing.transport import Call, Response, Transport, TransportError, end_to_end

_LIMIT = 2**25  # above any reply that SageMaker lets through
_JSON: Headers = (("Content-Type", "application/json"),)
_OWN_ROUTES = ("/generate", "/generate_stream")  # TGI's, which `/invocations` serves in other words


class Aws:
    """The region, address and credentials, from botocore's usual chain."""

    def __init__(self) -> None:
        try:
            session = botocore.session.get_session()
            client = session.create_client("sagemaker-runtime", os.environ.get("AWS_REGION"))
            self._credentials = session.get_credentials()
        except (BotoCoreError, ClientError, ValueError) as error:
            raise SettingsError(f"sagemaker: {error} Set AWS_REGION and AWS credentials") from None
        if self._credentials is None:
            raise SettingsError(
                "sagemaker: no AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID "
                "and AWS_SECRET_ACCESS_KEY, or run with an IAM role"
            )
        self.url: str = client.meta.endpoint_url.rstrip("/")
        self._region = client.meta.region_name

    def sign(self, call: Call) -> Call:
        """It may block, to refresh a role's credentials."""
        request = AWSRequest(call.method, self.url + call.target, dict(call.headers), call.body)
        try:
            credentials = self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError):
            raise TransportError("AWS credentials cannot be refreshed", sent=False) from None
        SigV4Auth(credentials, "sagemaker", self._region).add_auth(request)
        return call._replace(headers=tuple(request.headers.items()))


class SageMakerTransport(Transport):
    def __init__(self, endpoint: str, engine: Engine, aws: Aws, http: Transport) -> None:
        self._endpoint = endpoint
        self._engine = engine
        self._aws = aws
        self._http = http

    async def send(self, call: Call) -> Response:
        if call.method != "POST" and call.path in ("/ping", self._engine.health):
            return _Whole(Reply(200, ()))  # the endpoint offers no way to ask
        body = parse_request(call.body) or {}
        dialect = self._engine.dialect(call.path, body)
        invocable = self._engine.dialects("/invocations") or (dialect,)
        native = call.path in _OWN_ROUTES and dialect is not None and dialect.prompt == "inputs"
        if call.method != "POST" or not (
            call.path == "/invocations" or native or (dialect and dialect in invocable)
        ):
            why = (
                "detproxy: a SageMaker endpoint serves only what its container's /invocations does"
            )
            return _Whole(Reply(404, _JSON, serialise({"error": why})))
        stream = dialect if dialect and dialect.form(body).stream else None
        if native and body:
            call = call._replace(body=serialise(_as_invocation(body, stream is not None)))

        action = "invocations-response-stream" if stream else "invocations"
        target = f"/endpoints/{self._endpoint}/{action}"
        call = Call("POST", target, _passed_on(call.headers, stream is not None), call.body)
        response = await self._http.send(await asyncio.to_thread(self._aws.sign, call))
        if stream and response.status == 200:
            return _EventStream(response, stream)
        with closing(response):
            headers = end_to_end(response.headers, "content-length")
            reply = Reply(response.status, headers, await response.read_all(_LIMIT))
        return _Whole(_unlisted(reply) if native and reply.status == 200 else _unwrapped(reply))


class _Whole(Response):
    def __init__(self, reply: Reply) -> None:
        self.status, self.headers, self._body = reply.status, reply.headers, reply.body

    async def read(self) -> bytes:
        body, self._body = self._body, b""
        return body

    def close(self) -> None:
        pass


class _EventStream(Response):
    """The container's own bytes, out of the events that carry them."""

    def __init__(self, response: Response, dialect: Dialect) -> None:
        stated = Reply(200, response.headers).header("x-amzn-sagemaker-content-type")
        content_type = (("Content-Type", stated or dialect.framing.content_type),)
        self.status = 200
        self.headers = end_to_end(response.headers, "content-type", "content-length") + content_type
        self._response = response
        self._events = EventStreamBuffer()
        self._unparsed = 0

    async def read(self) -> bytes:
        while True:
            try:
                event = next(self._events, None)
            except (ParserError, KeyError, ValueError):
                raise TransportError("its event stream is damaged") from None
            if event is None:
                if not (chunk := await self._response.read()):
                    if self._unparsed:
                        raise TransportError("its event stream broke off")
                    return b""
                self._events.add_data(chunk)
                self._unparsed += len(chunk)
                continue
            self._unparsed -= event.prelude.total_length
            if event.headers.get(":message-type") != "event":
                raise TransportError("SageMaker reported that the stream failed")
            if event.headers.get(":event-type") == "PayloadPart" and event.payload:
                return bytes(event.payload)

    def close(self) -> None:
        self._response.close()


def _passed_on(headers: Headers, stream: bool) -> Headers:
    """Only those that SageMaker takes. The caller's credentials mean nothing to it."""
    names = {
        "content-type": "content-type",
        "accept": "x-amzn-sagemaker-accept" if stream else "accept",
    }
    lowered = ((name.lower(), value) for name, value in headers)
    kept = {
        names.get(n, n): v for n, v in lowered if n in names or n.startswith("x-amzn-sagemaker-")
    }
    return tuple(({"content-type": "application/json"} | kept).items())


def _as_invocation(body: Json, stream: bool) -> Json:
    invocation = body | {"stream": stream}
    if isinstance(options := body.get("parameters"), dict) and not options.get("return_full_text"):
        invocation["parameters"] = options | {"return_full_text": False}  # its default differs
    return invocation


def _unlisted(reply: Reply) -> Reply:
    with suppress(KeyError, TypeError, ValueError):
        (answer,) = list.copy(parse_answer(reply.body))
        return replace(reply, body=serialise(answer))
    return reply


def _unwrapped(reply: Reply) -> Reply:
    """The engine's own error, out of the `ModelError` that hides it."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        if (
            reply.status == 424
            and 400 <= (error := parse_answer(reply.body))["OriginalStatusCode"] < 600
        ):
            return Reply(
                int(error["OriginalStatusCode"]),
                _JSON,
                (error.get("OriginalMessage") or "").encode(),
            )
    return reply
