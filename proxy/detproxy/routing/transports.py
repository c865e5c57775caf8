"""The ways to reach one backend's replicas."""

import ssl
from importlib.util import find_spec

from detproxy.config import BackendSettings, SettingsError, Timeouts
from detproxy.config.values import SAGEMAKER
from detproxy.engines import ENGINES
from detproxy.routing.http import HttpTransport, http_session
from detproxy.routing.transport import Transport


class Transports:
    def __init__(self, settings: BackendSettings, timeouts: Timeouts) -> None:
        self._engine = settings.engine
        self._timeouts = timeouts
        tls = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else None
        self._session = http_session(timeouts, tls)

    def to(self, url: str, host: str | None = None) -> Transport:
        """`host` is the name that was resolved to the URL's address."""
        if not url.startswith(SAGEMAKER):
            return HttpTransport(self._session, url, host, self._timeouts)
        if not find_spec("botocore"):
            raise SettingsError(f"{url} needs an extra: in the source, pip install '.[sagemaker]'")
        from detproxy.routing.sagemaker import Aws, SageMakerTransport

        aws = Aws()
        endpoint, engine = url.removeprefix(SAGEMAKER), ENGINES[self._engine]
        return SageMakerTransport(endpoint, engine, aws, self.to(aws.url))

    async def aclose(self) -> None:
        await self._session.close()
