"""A request on its way to a replica, and the reply on its way back."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from detproxy.dialects.answer import Headers

# RFC 9110, 7.6.1. Each applies to one connection, as does any header that `Connection` names.
_HOP_BY_HOP = frozenset(
    {
        *("connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"),
        *("proxy-authenticate", "proxy-authorization", "proxy-authentication-info", "trailer"),
    }
)


class Call(NamedTuple):
    method: str
    target: str  # path and query, as the caller spelt them
    headers: Headers = ()
    body: bytes = b""

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def query(self) -> str:
        return self.target.partition("?")[2]


class TransportError(Exception):
    """The exchange broke. Its text names the cause, and quotes nothing of the request."""

    def __init__(
        self, why: str, *, sent: bool = True, silent: bool = False, ours: bool = False
    ) -> None:
        super().__init__(why)
        self.sent = sent  # whether the replica may have seen the request
        self.silent = silent
        self.ours = ours  # this host ran out of sockets, which says nothing about the replica


class Response(ABC):
    status: int
    headers: Headers

    @abstractmethod
    async def read(self) -> bytes:
        """What has arrived, or nothing at the end. Raises `TransportError` if the body is cut."""

    @abstractmethod
    def close(self) -> None:
        """Hangs up, if the body has not ended."""

    async def read_all(self, limit: int) -> bytes:
        body = bytearray()
        while chunk := await self.read():
            body += chunk
            if len(body) > limit:
                raise TransportError(f"the reply is longer than {limit} bytes")
        return bytes(body)


class Transport(ABC):
    """The way to one replica."""

    @abstractmethod
    async def send(self, call: Call) -> Response:
        """Returns when the reply's head has come, or raises `TransportError`."""


def end_to_end(headers: Headers, *dropped: str) -> Headers:
    named = [value for name, value in headers if name.lower() == "connection"]
    drop = _HOP_BY_HOP.union(dropped, ",".join(named).lower().replace(",", " ").split())
    return tuple([header for header in headers if header[0].lower() not in drop])


def bearer(api_key: str | None) -> Headers:
    return (("Authorization", f"Bearer {api_key}"),) if api_key else ()
