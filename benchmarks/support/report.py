"""What a benchmark reports, and how it is timed and printed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.support.timing import best_of, timed


@dataclass(frozen=True)
class Result:
    """One measure, with a target of `at_least` or `at_most` where it has one."""

    measure: str
    value: float
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f">= {self.at_least:g}"
        return "" if self.at_most is None else f"<= {self.at_most:g}"

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


def best_seconds(methods: Mapping[str, Callable[[], object]], rounds: int = 9) -> dict[str, float]:
    """Returns each method's best time. They take turns, so that noise affects them all alike."""
    return best_of({name: timed(run) for name, run in methods.items()}, rounds)


def show(results: Sequence[Result]) -> None:
    table = Table("Measure", "Result", "Target", "", "Detail")
    for result in results:
        outcome = ("met" if result.met else "MISSED") if result.target else ""
        value = f"{result.value:.3g} {result.unit}"
        table.add_row(*map(Text, (result.measure, value, result.target, outcome, result.detail)))
    console = Console()
    Console(width=console.width if console.is_terminal else 160).print(table)
