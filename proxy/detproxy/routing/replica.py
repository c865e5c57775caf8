"""One engine process, and what is known about it."""

from dataclasses import dataclass
from typing import NamedTuple

from detproxy.engines.base import Description, Engine


class Place(NamedTuple):
    """A replica's labels in metrics, logs and provenance."""

    backend: str
    pool: str
    replica: str


@dataclass(eq=False)
class Replica:
    place: Place
    up: bool = False
    problem: str = "not probed yet"
    # Both are kept while it is down: its pins are still served.
    engine: Engine | None = None
    description: Description | None = None
    described: float = 0  # when the probe behind them was sent
    outstanding: int = 0

    @property
    def url(self) -> str:
        return self.place.replica
