"""The ways to reach one backend's replicas."""

from detproxy.config import BackendSettings, Timeouts
from detproxy.routing.http import HttpTransport, http_session
from detproxy.routing.transport import Transport


class Transports:
    def __init__(self, settings: BackendSettings, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._session = http_session(timeouts)

    def to(self, url: str, host: str | None = None) -> Transport:
        """`host` is the name that was resolved to the URL's address."""
        return HttpTransport(self._session, url, host, self._timeouts)

    async def aclose(self) -> None:
        await self._session.close()
