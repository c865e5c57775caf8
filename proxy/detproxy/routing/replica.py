"""One engine process, and what is known about it."""

from math import inf
from time import monotonic
from typing import NamedTuple

from detproxy.answers.compare import Result
from detproxy.engines.base import Description, Engine
from detproxy.metrics import Metrics
from detproxy.routing.transport import Transport


class Place(NamedTuple):
    """A replica's labels in metrics, logs and provenance."""

    backend: str
    pool: str
    replica: str


class Replica:
    def __init__(self, place: Place, transport: Transport, metrics: Metrics, *, solo: bool) -> None:
        self.place = place
        self.transport = transport
        self.solo = solo
        self.strict = place.pool == "strict"

        self.up = False
        self.problem = "not probed yet"
        self.warning = ""
        # Both are kept while it is down: its pins are still served.
        self.engine: Engine | None = None
        self.description: Description | None = None
        self.described = 0.0  # when the probe behind them was sent

        self.outstanding = 0
        self.resting = False  # it has just turned a request away
        self.contended = False  # it has done so since our last turn
        # Set by a refusal and raised by each acceptance, so that the line does not rush it at once.
        self.room = inf
        self.overloaded = -inf  # when it last gave 429 or 503
        self.failures = 0  # in a row
        self.ejections = 0  # since its last success
        self.ejected_until = 0.0
        self.distrusted = False
        self.strikes = 0  # suspect answers in a row that another replica put right
        self._entered = self._accounted = 0.0

        # Bound now, so that a replica that has left the pool cannot bring its series back.
        self.generations = metrics.generations.labels(*place)
        self.times_ejected = metrics.ejections.labels(*place)
        self._busy = metrics.replica_busy.labels(*place)
        self.commits_lost = metrics.commits_lost.labels(*place)
        for result in Result:
            metrics.audits.labels(result, *place)
        metrics.wide_splits.labels(*place)
        metrics.replica_up.labels(*place).set_function(lambda: self.up)
        metrics.replica_ejected.labels(*place).set_function(lambda: self.ejected)
        metrics.replica_distrusted.labels(*place).set_function(lambda: self.distrusted)
        metrics.replica_outstanding.labels(*place).set_function(lambda: self.outstanding)

    @property
    def ejected(self) -> bool:
        return monotonic() < self.ejected_until

    @property
    def drawbacks(self) -> tuple[bool, ...]:
        """Worst first. A replica with any gets requests only if no other is better."""
        return not self.up, self.distrusted, self.ejected

    @property
    def free(self) -> bool:
        return not self.resting and self.outstanding < (1 if self.solo else self.room)

    @property
    def load(self) -> tuple[int, float]:
        return self.outstanding, self._entered  # among equals, take turns

    def enter(self) -> None:
        self.account()
        self.outstanding += 1
        self._entered = self._accounted

    def leave(self) -> None:
        self.account()
        self.outstanding -= 1

    def account(self) -> None:
        """Brings its busy time up to date."""
        now = monotonic()
        if self.outstanding:
            self._busy.inc(now - self._accounted)
        self._accounted = now
