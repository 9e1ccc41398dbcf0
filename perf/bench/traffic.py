"""What is asked of one run, and what its load generator saw."""

from dataclasses import dataclass, field
from typing import Any

from .process import MeasurementError
from .workload import Workload

# At a fixed rate, opening ledgers and the like must not count as latency.
FIXED_RATE_WARM_UP_SECONDS = 1

# In the shape of `geminga perf run`: p50_us, p99_us, p99_9_us and a curve.
Latency = dict[str, Any]


@dataclass(frozen=True)
class Pace:
    seconds: float
    # For all copies together.
    disk_bytes: int
    # None is flat out.
    rate: int | None = None
    java_client: bool = False

    @property
    def warm_up_seconds(self) -> int:
        """Flat out there is none: `Traffic.rate` would leave out what was in flight at its end."""
        return FIXED_RATE_WARM_UP_SECONDS if self.rate else 0

    def messages_max(self, workload: Workload) -> int:
        return self.disk_bytes // workload.quorum_sizes[1] // workload.size


@dataclass(frozen=True)
class Traffic:
    """Messages that were all confirmed, and all received by every subscription."""

    messages: int
    # A Unix time, and how long after it the last message arrived.
    start: float
    seconds: float
    publish: Latency | None = None
    end_to_end: Latency | None = None
    timeline: list[int] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.messages / self.seconds


def from_report(report: Any, subscriptions: int = 1) -> Traffic:
    """From the JSON of `geminga perf run`, which our Java programs print too."""
    publish, consume = report["publish"], report.get("consume")
    if consume and consume["messages"] != publish["messages"] * subscriptions:
        raise MeasurementError(f"{publish['messages']} were sent, and {consume['messages']} came")
    if publish["messages"] == 0:
        raise MeasurementError("no message was sent")
    return Traffic(
        publish["messages"],
        report["measured_from_unix_ms"] / 1e3,
        max(stage["seconds"] for stage in (publish, consume) if stage),
        publish["latency"],
        consume and consume["latency"],
        [second["messages"] for second in report.get("publish_timeline", [])],
    )


class Quotas:
    """For tools that take a count and no duration: what the last run suggests would fill the time."""

    FIRST = 2000
    GROWTH_MAX = 30

    def __init__(self) -> None:
        self.last: dict[str, Traffic] = {}

    def messages(self, workload: Workload, pace: Pace) -> int:
        count = self.FIRST
        if last := self.last.get(workload.name):
            count = min(int(last.rate * pace.seconds), last.messages * self.GROWTH_MAX)
        return max(1, min(count, pace.messages_max(workload)))

    def is_known(self, workload: Workload) -> bool:
        return workload.name in self.last and self.last[workload.name].seconds > 0.3

    def learn(self, workload: Workload, traffic: Traffic) -> Traffic:
        self.last[workload.name] = traffic
        return traffic
