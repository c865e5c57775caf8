"""Classify and key: from a request to its plan."""

from urllib.parse import unquote

from detproxy.answers.directives import Directive, parse_directives
from detproxy.answers.key import KeyParts, canonical_body, digest, request_digest
from detproxy.answers.scope import Scope, select
from detproxy.config import Settings
from detproxy.dialects.answer import Headers
from detproxy.dialects.base import Dialect
from detproxy.dialects.documents import Json, parse_request
from detproxy.dialects.openai import CHAT
from detproxy.engines import ENGINES
from detproxy.engines.base import SAGEMAKER_SESSION, SAGEMAKER_TARGETS, Decoding, Engine
from detproxy.engines.classify import classify
from detproxy.pinning.index import Index
from detproxy.pinning.plan import Plan, Relay
from detproxy.reasons import Bypass, Refusal, Refused, Unpinned
from detproxy.routing.backend import Backend
from detproxy.routing.dispatch import Dispatcher
from detproxy.routing.router import Router
from detproxy.routing.transport import Call

DETERMINISM = "x-determinism"
SALT = "x-determinism-salt"
_ENCODING = "content-encoding"


class Planner:
    def __init__(self, router: Router, settings: Settings) -> None:
        self.router = router
        self._scope = Scope(settings.scope)
        self._defaults = settings.determinism
        self._index = Index(settings.limits.memory // 2)
        self.awaits_engine = True
        self._forget()
        router.on_change(self._forget)
        # Every header that a plan depends on. `_plan` is shown no other.
        self._counted = frozenset((DETERMINISM, SALT, _ENCODING, *self._scope.headers)).union(
            (*SAGEMAKER_TARGETS, SAGEMAKER_SESSION),
            *(engine.key_headers + engine.state_headers for engine in ENGINES.values()),
        )

    def plan(self, call: Call) -> Plan | Relay:
        """Raises `Refused` if the request's directives cannot be met."""
        if call.method != "POST":
            model = unquote(call.path.removeprefix("/v1/models/"))
            return Relay(self.router.choose(model), Bypass.ROUTE)
        headers = tuple([header for header in call.headers if header[0].lower() in self._counted])
        if known := self._index.get(call.target, headers, call.body):
            return known
        plan = self._plan(call._replace(headers=headers))
        if isinstance(plan, Plan):
            self._index.put(call.target, headers, call.body, plan)
        return plan

    async def identify(self, call: Call) -> None:
        """Probes an engine that was not there, so that its very first answer can be pinned."""
        for dispatcher in self.router.dispatchers:
            backend = dispatcher.backend
            absent = not backend.identified and not any(r.up for r in backend.replicas)
            if absent and call.method == "POST" and _is_generation(backend, call.path):
                await dispatcher.monitor.sweep()

    def dialect(self, call: Call) -> Dialect:
        """The best guess at the dialect in which a caller expects an error."""
        engines = [backend.engine for backend in self.router.backends if backend.engine]
        for engine in (*engines, *ENGINES.values()):
            if candidates := engine.dialects(call.path):
                body = parse_request(call.body) if len(candidates) > 1 else None
                return engine.dialect(call.path, body or {}) or candidates[0]
        return CHAT

    def _forget(self) -> None:
        self._index.clear()
        self.awaits_engine = not all(backend.identified for backend in self.router.backends)

    def _plan(self, call: Call) -> Plan | Relay:
        encodings = {value.lower() for _, value in select(call.headers, (_ENCODING,))}
        body = parse_request(call.body) if encodings <= {"identity"} else None
        dispatcher = self.router.choose(body and body.get("model"))
        if not _is_generation(dispatcher.backend, call.path):
            return Relay(dispatcher, Bypass.ROUTE)
        directives = self._directives(call)
        plan = self._pinnable(dispatcher, call, body, directives)
        if isinstance(plan, Plan):
            return plan
        why = f"It is {plan}: {plan.meaning}"
        if Directive.REQUIRE in directives:
            # An engine that is not there yet is no fault of the request.
            raise Refused(Refusal.NOT_PINNABLE, why, 503 if plan is Bypass.UNIDENTIFIED else None)
        if Directive.ONLY_PINNED in directives:
            raise Refused(Refusal.NO_PIN, why)
        engine = dispatcher.backend.engine
        dialect = engine.dialect(call.path, body) if engine and body else None
        return Relay(
            dispatcher, plan, dialect if dialect and dialect.form(body or {}).stream else None
        )

    def _directives(self, call: Call) -> frozenset[Directive]:
        values = [value for _, value in select(call.headers, (DETERMINISM,))]
        try:
            return parse_directives(",".join(values)) or self._defaults
        except ValueError as error:
            raise Refused(Refusal.BAD_REQUEST, f"In X-Determinism, {error}.") from None

    def _pinnable(
        self,
        dispatcher: Dispatcher,
        call: Call,
        body: Json | None,
        directives: frozenset[Directive],
    ) -> Plan | Bypass:
        backend = dispatcher.backend
        if Directive.OFF in directives:
            return Bypass.OFF
        if body is None:
            return Bypass.UNPARSEABLE
        if not (engine := backend.engine) or not (identity := backend.identity(engine.model(body))):
            return Bypass.UNIDENTIFIED
        if not (dialect := engine.dialect(call.path, body)):
            return Bypass.UNPARSEABLE
        names = {name.lower() for name, _ in call.headers}
        defaults = backend.description.defaults if backend.description else {}
        decoding = classify(engine, dialect, body, names, defaults)
        if isinstance(decoding, Bypass):
            return decoding
        if decoding is Decoding.SAMPLED and Directive.PIN not in directives:
            return Bypass.SAMPLED
        canonical = canonical_body(dialect, body, decoding)
        if not dialect.generates and Directive.PIN not in directives:
            return Bypass.EMBEDDINGS
        headers = _output_headers(engine, call)
        parts = KeyParts(
            identity,
            self._scope.of(call.headers),
            digest(*(value for _, value in select(call.headers, (SALT,)) if value)),
            request_digest(dialect, body, canonical, call.query, headers),
        )
        form, choices = dialect.form(body), dialect.choices(body)
        model, unpinned = engine.model(body), None
        if engine.garbles_in_batches(dialect, body):
            if backend.has_strict:
                directives |= {Directive.STRICT}
            elif directives.isdisjoint({Directive.PIN, Directive.STRICT}):
                unpinned = Unpinned.BATCHED_PREFILL
        # A forced pin would differ on every run, and `only-pinned` promises no generation.
        forced = decoding is Decoding.SAMPLED or not dialect.generates
        audited = not forced and Directive.ONLY_PINNED not in directives
        return Plan(
            dispatcher,
            parts.key(),
            parts,
            model,
            engine,
            dialect,
            form,
            choices,
            directives,
            unpinned,
            audited,
            greedy=decoding is Decoding.GREEDY,
        )


def _is_generation(backend: Backend, path: str) -> bool:
    engines = [backend.engine] if backend.engine else ENGINES.values()
    return any(engine.dialects(path) for engine in engines)


def _output_headers(engine: Engine, call: Call) -> Headers:
    targets = select(call.headers, SAGEMAKER_TARGETS)
    # Those are read on one route alone, and a path that is not in the table names a model.
    place = ((":path", call.path),) if targets or call.path not in engine.routes else ()
    return select(call.headers, engine.key_headers) + targets + place
