"""All that a comparison has measured so far, as it is saved after every run."""

import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from .process import MeasurementError
from .traffic import Latency
from .workload import Workload

FILE = "results.json"


@dataclass(frozen=True)
class Case:
    """What every system is put through alike."""

    workload: str
    java_client: bool = False
    half_rate: bool = False

    def __str__(self) -> str:
        client = ", Java client" if self.java_client else ""
        return self.workload + client + (", half of Pulsar's rate" if self.half_rate else "")


@dataclass(frozen=True)
class Run:
    case: Case
    system: str
    round: int
    messages: int
    seconds: float
    server_cpu_seconds: float
    # Of the load's CPUs. Near 1, the load may have been the limit.
    load_busy: float
    resident_mib: float
    # The share of a CPU that the server's JVM still spent on that.
    compiling: float = 0
    target_rate: int | None = None
    publish: Latency | None = None
    end_to_end: Latency | None = None
    timeline: list[int] = field(default_factory=list)

    def rate(self) -> float:
        return self.messages / self.seconds

    def per_cpu_second(self) -> float:
        return self.messages / self.server_cpu_seconds


Measure = Callable[[Run], float | None]


def percentile(stage: str, key: str) -> Measure:
    return lambda run: (getattr(run, stage) or {}).get(key)


@dataclass
class Results:
    # The machine, and the flags that affect figures.
    conditions: dict[str, Any]
    versions: dict[str, str] = field(default_factory=dict)
    workloads: dict[str, Workload] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    idle_mib: dict[str, list[float]] = field(default_factory=dict)
    # For each kind of server: syncs of the disk per message, with one message in flight.
    syncs: dict[str, float] = field(default_factory=dict)
    # By workload, then by system: why it sat out.
    absences: dict[str, dict[str, str]] = field(default_factory=dict)
    # What has not been measured, and why.
    failures: dict[str, str] = field(default_factory=dict)

    def cases(self) -> list[Case]:
        return list(dict.fromkeys(run.case for run in self.runs))

    def of(self, case: Case, system: str) -> list[Run]:
        return [run for run in self.runs if run.case == case and run.system == system]

    def systems(self, case: Case) -> list[str]:
        return [system for system in self.versions if self.of(case, system)]

    def median(self, case: Case, system: str, measure: Measure) -> float | None:
        values = [value for run in self.of(case, system) if (value := measure(run)) is not None]
        return statistics.median(values) if values else None

    def half_rate(self, case: Case) -> int | None:
        """Fixed by the case's first run, since a resumed comparison may move Pulsar's median."""
        if earlier := [run for run in self.runs if run.case == case]:
            return earlier[0].target_rate
        top = self.median(replace(case, half_rate=False), "pulsar", Run.rate)
        return None if top is None else max(1, round(top / 2))

    def has_one_load(self, case: Case) -> bool:
        """With another beside it, whose cost grows with the run's length, CPU time is unfair."""
        return not self.workloads[case.workload].backlog

    def save(self, directory: Path) -> None:
        partial = directory / f"{FILE}.new"
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(directory / FILE)

    @staticmethod
    def read(directory: Path) -> "Results":
        try:
            saved = json.loads((directory / FILE).read_bytes())
            saved["workloads"] = {name: Workload(**w) for name, w in saved["workloads"].items()}
            saved["runs"] = [Run(**run | {"case": Case(**run["case"])}) for run in saved["runs"]]
            return Results(**saved)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise MeasurementError(f"{directory / FILE} holds no comparison: {error!r}") from None
