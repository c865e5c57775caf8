"""A cap on concurrent retries, so that an engine in trouble is not sent everything twice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_FLOOR, _SHARE = 8, 0.2


class RetryBudget:
    def __init__(self, outstanding: Callable[[], int]) -> None:
        self._outstanding = outstanding
        self._spent = 0

    @contextmanager
    def attempt(self) -> Iterator[bool]:
        """Yields whether a retry may run inside."""
        allowed = self._spent < max(_FLOOR, _SHARE * self._outstanding())
        self._spent += allowed
        try:
            yield allowed
        finally:
            self._spent -= allowed
