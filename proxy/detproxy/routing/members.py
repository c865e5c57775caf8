"""The replicas that a backend's settings name, as a list or through DNS."""

import asyncio
import socket

from yarl import URL

from detproxy import logs
from detproxy.config import BackendSettings
from detproxy.metrics import Metrics
from detproxy.routing.replica import Place, Replica
from detproxy.routing.transports import Transports

_RESOLVE_TIMEOUT = 2


class Members:
    def __init__(self, settings: BackendSettings, transports: Transports, metrics: Metrics) -> None:
        self._settings = settings
        self._transports = transports
        self._metrics = metrics
        self._addresses: dict[str, list[str]] = {}
        self._known: dict[Place, Replica] = {}

    async def current(self) -> list[Replica]:
        """A replica stays the same object for as long as it is named, or has requests."""
        settings, found = self._settings, {}
        for pool, sources in (("shared", settings.upstream), ("strict", settings.strict.replicas)):
            for source in sources:
                host = URL(source).host if source.startswith("dns+") else None
                for url in await self._resolve(source) if host else [source]:
                    place = Place(settings.name, pool, url)
                    found[place] = self._known.get(place) or self._admit(place, host)
        # A busy pod can drop out of DNS and return. As a new solo replica it would seem free.
        busy = {place: replica for place, replica in self._known.items() if replica.outstanding}
        for place in self._known.keys() - found.keys() - busy.keys():
            logs.info("a replica has left", **place._asdict())
            self._metrics.forget(place._asdict())
        self._known = busy | found
        return list(found.values())

    def _admit(self, place: Place, host: str | None) -> Replica:
        solo = place.pool == "strict" and self._settings.strict.mode == "solo"
        return Replica(place, self._transports.to(place.replica, host), self._metrics, solo=solo)

    async def _resolve(self, source: str) -> list[str]:
        """When DNS fails its last answer stands, and probes tell who is still there."""
        url = URL(source.removeprefix("dns+"))
        try:
            async with asyncio.timeout(_RESOLVE_TIMEOUT):
                records = await addresses_of(url.host or "")
        except OSError:
            if source not in self._addresses:
                logs.warning("a name does not resolve", name=url.host)
            return self._addresses.setdefault(source, [])
        self._addresses[source] = [str(url.with_host(address)).rstrip("/") for address in records]
        return self._addresses[source]


async def addresses_of(name: str) -> list[str]:
    """Of one family, or a pod that has both would count as two replicas."""
    records = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    family = min(record[0] for record in records)
    return sorted({str(record[4][0]) for record in records if record[0] == family})
