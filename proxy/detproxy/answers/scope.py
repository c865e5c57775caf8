"""Who may share a pin. A hit skips the engine's own check of credentials."""

from dataclasses import dataclass

from detproxy.answers.key import digest
from detproxy.dialects.answer import Headers

CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key")


@dataclass(frozen=True)
class Scope:
    rule: str  # credentials, shared or header:NAME

    @property
    def headers(self) -> tuple[str, ...]:
        if self.rule == "credentials":
            return CREDENTIAL_HEADERS
        return () if self.rule == "shared" else (self.rule.removeprefix("header:"),)

    def of(self, headers: Headers) -> str:
        """The digest of a caller's scope."""
        return digest(self.rule, select(headers, self.headers))


def select(headers: Headers, names: tuple[str, ...]) -> Headers:
    """The named headers, in the order of `names` whatever theirs was."""
    return tuple((name, v) for name in names for field, v in headers if field.lower() == name)
