"""Output for people. Text from an engine or a store is shown, and never acts on the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def printable(text: str, *, keep: str = "") -> str:
    """The text with its control characters spelt out, apart from those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields a function that counts work as done. The bar goes to standard error."""
    errors = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done=1: bar.advance(task, done)
