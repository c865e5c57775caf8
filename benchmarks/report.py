"""Figures beside their targets."""

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import machine


class Report:
    def __init__(self) -> None:
        self._table = Table("Measure", "Figure", "Target", "", box=box.MARKDOWN)
        self._machine = machine.description()

    def at_least(self, measure: str, figure: float, target: float) -> None:
        self._add(measure, figure, f"at least {target:g}", figure >= target)

    def under(self, measure: str, figure: float, target: float) -> None:
        self._add(measure, figure, f"under {target:g}", figure < target)

    def note(self, measure: str, figure: float) -> None:
        self._table.add_row(measure, _spelt(figure))

    def print(self) -> None:
        Console(width=110).print(self._machine, self._table)

    def _add(self, measure: str, figure: float, target: str, met: bool) -> None:
        self._table.add_row(measure, _spelt(figure), target, "met" if met else "MISSED")


def _spelt(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.2f}"
