"""Every setting, with its default. docs/configuration.md gives their meaning."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from detproxy.config import values
from detproxy.config.values import Address, Duration, Secret, Several, Size, read_secret

KIB, MIB, GIB = 2**10, 2**20, 2**30


def _readable(path: Path) -> Path:
    read_secret(path)
    return path


SecretFile = Annotated[Path, AfterValidator(_readable)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Limits(Section):
    body: Size = 64 * MIB
    answer: Size = 16 * MIB
    memory: Size = 256 * MIB
    store: Size = 10 * GIB


class Timeouts(Section):
    connect: Duration = 3
    first_byte: Duration = 3600
    idle: Duration = 600
    client: Duration = 60
    store: Duration | None = None
    lease: Duration = 5
    keep_alive: Duration = 10
    drain: Duration = 25


class BackendSettings(Section):
    upstream: Several[values.Upstream] = ()
    engine: values.EngineName = "auto"
    revision: values.Identity | None = None
    api_key: Secret | None = Field(None, repr=False)
    api_key_file: SecretFile | None = None

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if self.api_key and self.api_key_file:
            raise ValueError("api_key: set either this or api_key_file")
        return self

    def probe_key(self) -> str | None:
        return read_secret(self.api_key_file) if self.api_key_file else self.api_key


class Settings(BackendSettings):
    listen: values.Listen = Address("127.0.0.1", 8400)
    admin: values.Listen = Address("127.0.0.1", 8401)
    store: values.StoreUrl = Field(
        default_factory=lambda: f"sqlite:///{values.state_directory() / 'pins.db'}", repr=False
    )
    ttl: Duration | None = None
    scope: values.ScopeRule = "credentials"
    determinism: values.Directives = frozenset()
    probe_interval: Duration = 2
    access_log: bool = False
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
