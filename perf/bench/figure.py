"""A measurement beside its target."""

import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace

from .process import say


@dataclass(frozen=True)
class Figure:
    """A measurement, what it is compared with, and the bound on their ratio."""

    name: str
    unit: str
    measured: float
    reference: float
    reference_name: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        return self.measured / self.reference

    @property
    def met(self) -> bool:
        high_enough = self.at_least is None or self.ratio >= self.at_least
        return high_enough and (self.at_most is None or self.ratio <= self.at_most)

    def cells(self) -> list[str]:
        bounds = (("≥", self.at_least), ("≤", self.at_most))
        target = ", ".join(f"{sign} {bound:.3g}" for sign, bound in bounds if bound is not None)
        return [
            self.name,
            f"{self.measured:,.0f} {self.unit}",
            f"{self.reference_name}: {self.reference:,.0f} {self.unit}",
            f"{self.ratio:.2f}",
            target,
            target and ("met" if self.met else "MISSED"),
        ]

    def to_json(self) -> dict[str, object]:
        return asdict(self) | {"ratio": self.ratio, "met": self.met}


HEADINGS = ["Figure", "Measured", "Against", "Ratio", "Target", "Verdict"]


def medians(take: Callable[[], Iterable[Figure]], rounds: int) -> list[Figure]:
    """Take the same figures again and again, and give the median of each side."""
    taken: dict[str, list[Figure]] = {}
    for number in range(rounds):
        for figure in take():
            say(f"Round {number + 1}: {'; '.join(figure.cells()[:4])}")
            taken.setdefault(figure.name, []).append(figure)
    return [
        replace(
            alike[0],
            measured=statistics.median(figure.measured for figure in alike),
            reference=statistics.median(figure.reference for figure in alike),
        )
        for alike in taken.values()
    ]


def show(figures: Sequence[Figure], as_json: bool) -> bool:
    """Print them, and tell whether all are met."""
    if as_json:
        print(json.dumps({"figures": [figure.to_json() for figure in figures]}, indent=2))
    elif figures:
        rows = [HEADINGS, *(figure.cells() for figure in figures)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    return all(figure.met for figure in figures)
