import pytest

from tests.soak.checker import Generated, History, Served, Span, violations

FIRST, SECOND = Served("k", 1, 1, 2), Served("k", 2, 20, 21)
STALE = Served("k", 1, 30, 31)
PURGE = Span(10, 11)
SOUND = Generated(20, model=1, sound=True)


def found(*served, purge=None, outage=None, second=SOUND):
    history = History([FIRST, *served], {1: Generated(1, model=1, sound=True), 2: second})
    history.purges["k"] = [purge] if purge else []
    history.outages = [outage] if outage else []
    return " ".join(violations(history))


@pytest.mark.parametrize(
    ("verdict", "fault"),
    [
        (found(SECOND), "no purge between"),
        (found(SECOND, purge=Span(25, 26)), "no purge between"),
        (found(STALE, purge=PURGE), "after its purge"),
        (found(STALE, purge=PURGE, outage=Span(15, 16)), "after its purge"),
        (found(SECOND, purge=PURGE, second=SOUND._replace(model=2)), "two models"),
        (found(SECOND, purge=PURGE, second=SOUND._replace(sound=False)), "garbage"),
    ],
)
def test_each_breach_of_the_promise_is_found(verdict, fault):
    assert fault in verdict


def test_what_the_promise_allows_passes():
    assert not found(STALE)
    assert not found(Served("k", 1, 11.9, 12.5), SECOND, purge=PURGE)
    assert not found(SECOND, STALE, purge=PURGE, outage=Span(29, 32))
