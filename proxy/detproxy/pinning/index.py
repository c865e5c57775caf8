"""From a request's raw form to its plan, so that a repeated request is never parsed."""

import xxhash

from detproxy.dialects.answer import Headers
from detproxy.lru import Lru
from detproxy.pinning.plan import Plan

_OVERHEAD = 1500  # bytes of Python objects around a body


class Index:
    def __init__(self, limit: int) -> None:
        self._plans: Lru[tuple[int, str, Headers], tuple[bytes, Plan]] = Lru(limit)
        self._largest = limit // 8  # so that one body cannot push out all others

    def get(self, target: str, headers: Headers, body: bytes) -> Plan | None:
        found = self._plans.get((xxhash.xxh3_64_intdigest(body), target, headers))
        # xxh3 collisions can be made to order, so only equal bytes are the same request.
        return found[1] if found and found[0] == body else None

    def put(self, target: str, headers: Headers, body: bytes, plan: Plan) -> None:
        size = _OVERHEAD + len(target) + len(body) + len(plan.model)
        size += sum(len(name) + len(value) for name, value in headers)
        if size <= self._largest:
            self._plans.put((xxhash.xxh3_64_intdigest(body), target, headers), (body, plan), size)

    def clear(self) -> None:
        self._plans.clear()
