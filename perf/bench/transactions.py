"""Measure commit latency and transactions a second, beside Apache Pulsar under the same client.

The exit status is 2 if a figure could not be taken. docs/benchmarks.md has the method.
"""

import argparse
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import workload
from .compare import override
from .figure import Figure, medians, show
from .machine import Machine, claimed, exit_status, figures_parser, positive
from .process import Command, MeasurementError, cpu_list, json_from, say
from .registries import CACHE, Registries
from .server import Server
from .systems.base import Setup, System
from .systems.geminga import Geminga
from .systems.pulsar import Pulsar
from .warmth import WARM_UP_SECONDS, repeat_until_warm

# It gives the servers their shape: one node, with one copy of each entry.
STANDALONE = "100b-1p"
DISK_BYTES = 5e9
# A run opens new topics, whose first transactions are slower.
SETTLING_SECONDS = 1
PULSAR_SETTINGS = ["transactionCoordinatorEnabled=true"]
STAGES = {"commit": "commit", "transaction": "whole transaction"}


@dataclass(frozen=True)
class Run:
    report: Any
    server_cpu_seconds: float

    def rate(self) -> float:
        return float(self.report["transactions_per_second"])

    def per_cpu_second(self) -> float:
        return float(self.report["transactions_with_warm_up"]) / self.server_cpu_seconds

    def latency_us(self, stage: str, percentile: str) -> float:
        if self.report[stage] is None:
            raise MeasurementError("no transaction began in the measured time; raise --seconds")
        return float(self.report[stage][f"{percentile}_us"])


class Bench:
    def __init__(self, machine: Machine, arguments: argparse.Namespace) -> None:
        def setup(name: str, settings: list[str]) -> Setup:
            own = [each for system, each in arguments.set if system == name]
            registries = Registries(arguments.cache.resolve(), machine.cpus)
            return Setup(machine, registries, arguments.warm_up, settings + own)

        self.machine, self.arguments = machine, arguments
        self.geminga = Geminga(setup("geminga", []))
        self.pulsar = Pulsar(setup("pulsar", PULSAR_SETTINGS))
        [self.shape] = workload.select([STANDALONE])

    def load(self, system: System, server: Server, at_once: int, seconds: float) -> Run:
        cpus = self.machine.load_cpus
        command: Command = [
            *(self.machine.binary, "perf", "transactions", "--json", "--cpus", cpu_list(cpus)),
            *("--url", server.address, "--topic", next(system.topics), "--at-once", at_once),
            *("--warm-up", f"{SETTLING_SECONDS}s", "--duration", f"{seconds:f}s"),
        ]
        before = server.cpu_seconds()
        report = json_from(cpus, command)
        return Run(report, server.cpu_seconds() - before)

    def warm_up(self) -> None:
        with self.pulsar.turn(self.shape, None) as server:

            def once() -> bool:
                self.load(self.pulsar, server, self.arguments.at_once, 2 * WARM_UP_SECONDS)
                self.load(self.pulsar, server, 1, SETTLING_SECONDS)
                return True

            repeat_until_warm(self.machine, lambda: server.children, once, self.arguments.warm_up)

    def turn(self, system: System, at_once: int) -> Run:
        with system.turn(self.shape, None) as server:
            return self.load(system, server, at_once, self.arguments.seconds)

    def figures(self) -> Iterator[Figure]:
        for at_once in (1, self.arguments.at_once):
            runs = [self.turn(system, at_once) for system in (self.geminga, self.pulsar)]
            rows = [("transactions", "/s", [run.rate() for run in runs])]
            if at_once > 1:
                rows += [("per server CPU-second", "", [run.per_cpu_second() for run in runs])]
            rows += [
                (f"{name} {at}", "µs", [run.latency_us(stage, at) for run in runs])
                for stage, name in STAGES.items()
                for at in ("p50", "p99")
            ]
            for what, unit, (ours, theirs) in rows:
                yield Figure(f"{at_once} at a time: {what}", unit, ours, theirs, "Pulsar")

    def close(self) -> None:
        self.pulsar.stop()


def measure(arguments: argparse.Namespace) -> bool:
    with claimed(arguments, DISK_BYTES) as machine, closing(Bench(machine, arguments)) as bench:
        say(f"{bench.geminga.fetch()} and {bench.pulsar.fetch()}")
        bench.warm_up()
        taken = medians(bench.figures, arguments.rounds)
    return show(taken, arguments.json)


def main() -> int:
    parser = figures_parser(__doc__)
    add, whole, usual = parser.add_argument, positive(int), "default: %(default)s"
    many_help = f"transactions under way in the second case; {usual}"
    add("--at-once", type=whole, default=256, metavar="N", help=many_help)
    add("--seconds", type=positive(float), default=5, metavar="N", help=f"of a run; {usual}")
    warm_help = f"the most that Pulsar's JVM may warm up for; {usual}"
    add("--warm-up", type=positive(float), default=100, metavar="SECONDS", help=warm_help)
    set_help = "a server's setting, as in pulsar:KEY=VALUE, or its option, as in pulsar:-Xmx8g"
    add("--set", type=override, action="append", default=[], metavar="SYSTEM:...", help=set_help)
    add("--cache", type=Path, default=CACHE, help=f"for Pulsar's jars; {usual}")
    arguments = parser.parse_args()
    if arguments.at_once == 1:
        parser.error("--at-once must be above 1, which is measured in any case")
    for name, _ in arguments.set:
        if name not in ("geminga", "pulsar"):
            parser.error(f"--set names {name}, which is not being run")
    return exit_status(lambda: measure(arguments))
