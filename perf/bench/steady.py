"""Measure whether publishing stays as quick while the server has other work, and as time passes.

A load at a fixed rate runs alone, and then beside a cold backlog's drain, the mover, or the
trimming of many topics. The long run has retention deleting throughout. The exit status is 1 if a
target is missed, and 2 if the other work did not take place.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .figure import Figure, medians, show
from .generator import BATCHED, Generator
from .machine import MIB, Machine, claimed, exit_status, figures_parser, positive, require
from .process import MeasurementError, say
from .server import Server
from .systems.geminga import standalone

TOPICS = "persistent/public/default"
QUIET_SECONDS = 8
# Longer than the mover waits before it starts.
SETTLE_SECONDS = 2.5
WORK_SECONDS_MAX = 600
# Looking costs the load's CPU a little time.
LOOK_SECONDS = 0.2
P99_RATIO_MAX = 2

BACKLOG_BYTES = 4 << 30
TRIMMED_BYTES = 1 << 30
REORDERED_BYTES = 512 << 20
SERVER_FLAGS = {
    # The topics have no subscription, which would otherwise keep their messages for ten minutes.
    "trim": ["--set=log.unsubscribed_keep_seconds=0"],
    # Long enough for the quiet run to come first.
    "reorder": ["--set=storage.reorder_delay_ms=25000"],
}

LONG_RUN_RATE = 40_000
LONG_RUN_TOPICS = 4
RETAINED_MIB = 64
WINDOWS = 6
# What two windows of a healthy run differ by.
P99_DRIFT_MAX, SIZE_DRIFT_MAX = 1.25, 1.1


def p99(report: Any) -> float:
    if not report["publish"]["latency"]:
        raise MeasurementError("no message was sent while the other work lasted")
    return float(report["publish"]["latency"]["p99_us"])


def unchanged(look: Callable[[], int]) -> Callable[[], bool]:
    """The result tells whether `look` gives what it gave the time before."""
    last = look()

    def compare() -> bool:
        nonlocal last
        return last == (last := look())

    return compare


@dataclass
class Trial:
    """One server, and the load whose latency is watched."""

    machine: Machine
    server: Server
    rate: int
    topics: int

    def __post_init__(self) -> None:
        self.generator = Generator(self.machine, self.server)
        self.p99s: list[float] = []

    @contextmanager
    def watching(self) -> Iterator[Callable[[], None]]:
        """Starts the load, and yields the call from which it is measured."""
        with self.generator.cued("--topic", "live", "--rate", self.rate) as load:
            yield load.begin
            self.p99s.append(p99(load.end()))

    def quietly(self) -> None:
        self.server.settle(SETTLE_SECONDS)
        with self.watching() as begin:
            begin()
            time.sleep(QUIET_SECONDS)

    def read_bytes(self) -> int:
        return self.server.total("io", "read_bytes")

    def wait_for(self, condition: Callable[[], bool], failure: str) -> None:
        self.server.wait_for(condition, failure, LOOK_SECONDS, WORK_SECONDS_MAX)

    def backlog(self) -> str:
        backlog: tuple[str | int, ...] = ("--topics", 16, "--bytes", BACKLOG_BYTES, *BATCHED)
        self.generator.run("--mode", "backlog", *backlog)
        self.quietly()
        with self.watching() as begin:
            before = self.read_bytes()
            begin()
            drain = self.generator.run("--mode", "drain", *backlog, politely=True)["consume"]
        if (read := self.read_bytes() - before) < 0.9 * BACKLOG_BYTES:
            raise MeasurementError(f"only {read / 1e6:.0f} MB of the backlog came from the disk")
        return f"drained at {drain['bytes_per_second'] / 1e6:.0f} MB/s"

    def mover(self) -> str:
        # With two topics of three deleted, each segment is left a third live, and none empty.
        self.generator.run("--mode", "backlog", "--topics", 3, "--bytes", BACKLOG_BYTES, *BATCHED)
        live = BACKLOG_BYTES // 3
        self.quietly()
        with self.watching() as begin:
            before = self.read_bytes()
            for topic in ("perf-0", "perf-1"):
                self.server.admin("DELETE", f"{TOPICS}/{topic}?force=true")
            report = self.follow_mover(before, live, begin)
        self.generator.run("--mode", "drain", "--topic", "perf-2", "--bytes", live - MIB, *BATCHED)
        return report

    def reorder(self) -> str:
        # Each write holds a message or two of every topic.
        backlog: tuple[str | int, ...] = ("--topics", 500, "--bytes", REORDERED_BYTES)
        self.generator.run("--mode", "backlog", "--in-flight", 2, *backlog)
        before = self.read_bytes()
        self.quietly()
        # A quiet server reads a little too, but not a segment's worth.
        if self.read_bytes() > before + REORDERED_BYTES // 16:
            raise MeasurementError("the mover began before the quiet run had ended")
        before = self.read_bytes()
        with self.watching() as begin:
            # The last segment is not sealed.
            report = self.follow_mover(before, REORDERED_BYTES * 3 // 4, begin)
        drain = self.generator.run("--mode", "drain", *backlog)["consume"]
        return f"{report}, and then they drained at {drain['bytes_per_second'] / 1e6:.0f} MB/s"

    def follow_mover(self, read_before: int, live: int, begin: Callable[[], None]) -> str:
        """Nothing else reads from the disk."""
        self.wait_for(lambda: self.read_bytes() > read_before + 8 * MIB, "the mover had not begun")
        begin()
        began, has_stopped = time.monotonic(), unchanged(self.read_bytes)
        self.wait_for(
            lambda: has_stopped() and self.read_bytes() > read_before + 0.8 * live,
            "the mover had not finished",
        )
        read, seconds = self.read_bytes() - read_before, time.monotonic() - began
        return f"it read {read / 1e6:.0f} MB in {seconds:.1f} s"

    def trim(self) -> str:
        namespace = "namespaces/public/trimmed"
        self.server.admin("PUT", namespace, {})
        forever = {"retentionTimeInMinutes": -1, "retentionSizeInMB": -1}
        self.server.admin("POST", f"{namespace}/retention", forever)
        names: tuple[str | int, ...] = ("--topic", "public/trimmed/t", "--topics", self.topics)
        size = min(TRIMMED_BYTES // self.topics, MIB)
        began = time.monotonic()
        self.generator.run("--mode", "publish", *names, "--size", size, "--messages", self.topics)
        # That closes their ledgers, which only retention keeps from then on.
        self.server.admin("PUT", f"{namespace}/unload")
        say(f"{self.topics:,} topics were filled and unloaded in {time.monotonic() - began:.0f} s")
        files = self.server.file_bytes()
        [metadata] = (file for file in files if file.suffix == ".redb")

        def freed() -> int:
            return sum(stored for file, stored in files.items() if not file.exists())

        self.quietly()
        with self.watching() as begin:
            nothing = {"retentionTimeInMinutes": 0, "retentionSizeInMB": 0}
            self.server.admin("POST", f"{namespace}/retention", nothing)
            # Each trim is a change of metadata, and the load makes almost none.
            has_stopped = unchanged(lambda: metadata.stat().st_mtime_ns)
            self.wait_for(lambda: not has_stopped(), "trimming had not begun")
            begin()
            began = time.monotonic()
            self.wait_for(
                lambda: has_stopped() and freed() > 0.8 * size * self.topics,
                "the topics were not trimmed",
            )
            return f"freed {freed() / 1e6:.0f} MB in {time.monotonic() - began:.1f} s"


DISTURBANCES: dict[str, tuple[str, Callable[[Trial], str]]] = {
    "backlog": ("a cold backlog drains", Trial.backlog),
    "mover": ("the mover runs", Trial.mover),
    "reorder": ("the mover reorders", Trial.reorder),
    "trim": ("topics are trimmed", Trial.trim),
}


def disturbed(machine: Machine, arguments: argparse.Namespace) -> Iterator[Figure]:
    for name in (name for name in arguments.only if name in DISTURBANCES):
        what, disturb = DISTURBANCES[name]
        with standalone(machine, *SERVER_FLAGS.get(name, [])) as server:
            trial = Trial(machine, server, arguments.rate, arguments.topics)
            say(f"While {what}: {disturb(trial)}")
            trial.quietly()
        # A stall in the quiet figure would let any other pass, so the better of two counts.
        before, busy, after = trial.p99s
        say(f"Quiet p99: {before:,.0f} µs before, and {after:,.0f} µs after")
        quiet = min(before, after)
        yield Figure(f"Publish p99 while {what}", "µs", busy, quiet, "quiet", at_most=P99_RATIO_MAX)


def long_run(machine: Machine, minutes: float, rate: int) -> Iterator[Figure]:
    """One heavy load lasts throughout, and a light one for each window gives its latency."""
    p99s, memory, stored = [], [], []
    with standalone(machine) as server:
        retention = {"retentionTimeInMinutes": -1, "retentionSizeInMB": RETAINED_MIB}
        server.admin("POST", "namespaces/public/default/retention", retention)
        generator = Generator(machine, server)
        flags: tuple[str | int, ...] = ("--topics", LONG_RUN_TOPICS, "--rate", LONG_RUN_RATE)
        with generator.cued(*flags, politely=True) as heavy:
            heavy.begin()
            for number in range(WINDOWS):
                with generator.cued("--topic", "live", "--rate", rate) as light:
                    light.begin()
                    resident_mib, stored_mb = sizes_over(server, 60 * minutes / WINDOWS)
                    p99s.append(p99(light.end()))
                memory.append(resident_mib)
                stored.append(stored_mb)
                sizes = f"{resident_mib:.0f} MiB resident, {stored_mb:,.0f} MB stored"
                say(f"Window {number + 1}: p99 {p99s[-1]:,.0f} µs, {sizes}")
            published = heavy.end()["publish"]
        if server.stored_bytes() > 0.75 * published["payload_bytes"]:
            raise MeasurementError("retention deleted too little; run for longer")
    last, first = f"Last sixth of {minutes:g} min", "first sixth"
    # One stall at the start must not excuse any drift after it.
    early, better = min(p99s[:2]), "better of the first two"
    yield Figure(f"{last}: publish p99", "µs", p99s[-1], early, better, at_most=P99_DRIFT_MAX)
    yield Figure(f"{last}: memory", "MiB", memory[-1], memory[0], first, at_most=SIZE_DRIFT_MAX)
    yield Figure(f"{last}: on disk", "MB", stored[-1], stored[0], first, at_most=SIZE_DRIFT_MAX)
    kept = published["messages_per_second"]
    yield Figure(f"All {minutes:g} min: messages", "/s", kept, LONG_RUN_RATE, "due", at_least=0.99)


def sizes_over(server: Server, seconds: float) -> tuple[float, float]:
    """Median resident MiB and stored MB. Space is freed in ledgers, so one look says little."""
    end, resident, stored = time.monotonic() + seconds, [], []
    while time.monotonic() < end:
        time.sleep(1)
        server.check_alive()
        resident.append(server.resident_mib())
        stored.append(server.stored_bytes() / 1e6)
    return statistics.median(resident), statistics.median(stored)


def measure(arguments: argparse.Namespace) -> bool:
    require("chrt")
    with claimed(arguments, 2 * BACKLOG_BYTES) as machine:
        figures = medians(lambda: disturbed(machine, arguments), arguments.rounds)
        if "long" in arguments.only:
            figures += long_run(machine, arguments.minutes, arguments.rate)
    return show(figures, arguments.json)


def main() -> int:
    parser, parts = figures_parser(__doc__), [*DISTURBANCES, "long"]
    add = parser.add_argument
    add("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    for flag, kind, default, meaning in [
        ("--rate", int, 5000, "1 KiB messages a second, of the load whose latency is watched"),
        ("--topics", int, 30_000, "to trim"),
        ("--minutes", float, 30, "of the long run"),
    ]:
        add(
            flag,
            type=positive(kind),
            default=default,
            metavar="N",
            help=f"{meaning}; default: {default}",
        )
    arguments = parser.parse_args()
    return exit_status(lambda: measure(arguments))
