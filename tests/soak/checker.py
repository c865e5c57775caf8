"""The promise, checked against a recorded history. All times are on one monotonic clock."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

FRESH = 1.0  # seconds for which an instance may go on serving a purged pin


class Served(NamedTuple):
    """A whole response that was not marked unpinned."""

    key: str
    answer: int
    asked: float
    ended: float


class Generated(NamedTuple):
    at: float
    model: int
    sound: bool


class Span(NamedTuple):
    start: float
    end: float


@dataclass
class History:
    served: list[Served] = field(default_factory=list)
    generated: dict[int, Generated] = field(default_factory=dict)
    purges: defaultdict[str, list[Span]] = field(default_factory=lambda: defaultdict(list))
    outages: list[Span] = field(default_factory=list)  # when some instance could not ask the store


def violations(history):
    by_key = defaultdict(lambda: defaultdict(list))
    for response in history.served:
        by_key[response.key][response.answer].append(response)
    for key, answers in by_key.items():
        yield from (f"{key}: {fault}" for fault in _faults(history, answers, history.purges[key]))


def _faults(history, answers, purges):
    made = history.generated
    if not all(answer in made and made[answer].sound for answer in answers):
        yield "a broken, spliced or garbage answer was served as its pin"
        return
    if len({made[answer].model for answer in answers}) > 1:
        yield "it has answers of two models"
    # A successor is generated under a lease, which is given only once the pin is gone.
    for old, new in pairwise(sorted(answers, key=lambda answer: made[answer].at)):
        if not any(made[old].at <= p.end and p.start <= made[new].at for p in purges):
            yield f"it has the answers {old} and {new}, with no purge between them"
    for answer, responses in answers.items():
        pinned_by = min(response.ended for response in responses)
        gone = min((p.end + FRESH for p in purges if p.start >= pinned_by), default=None)
        late = (response for response in responses if gone is not None and response.asked > gone)
        if any(not _during_outage(response, history.outages) for response in late):
            yield f"the answer {answer} was served after its purge"


def _during_outage(response, outages):
    return any(o.start <= response.ended and response.asked <= o.end + FRESH for o in outages)
