"""Compare Geminga with Pulsar, BookKeeper, Kafka and NATS, all syncing before they acknowledge.

The servers take turns on the same CPUs. The exit status is 1 if a target is missed, and 2 if
something could not be measured. docs/benchmarks.md has the method.
"""

import argparse
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

from . import floor, report, verdicts, workload
from .figure import Figure, show
from .machine import (
    TARGET,
    Machine,
    claimed,
    executable,
    exit_status,
    parser_for,
    positive,
    require,
)
from .process import MeasurementError, cpu_list, say
from .registries import CACHE, Registries
from .results import FILE, Results
from .rounds import Comparison
from .systems.base import Setup, System
from .systems.bookkeeper import BookKeeper
from .systems.geminga import Geminga
from .systems.kafka import Kafka
from .systems.nats import Nats
from .systems.pulsar import Pulsar
from .traffic import Pace

SYSTEMS: dict[str, Callable[[Setup], System]] = {
    "geminga": Geminga,
    "pulsar": Pulsar,
    "bookkeeper": BookKeeper,
    "kafka": Kafka,
    "nats": Nats,
}
PARTS = ["idle", "throughput", "latency", "java"]

SECONDS, QUICK_SECONDS = 5.0, 2.0
WARM_UP_SECONDS_MAX = 60.0
RUN_BYTES = 6 * 10**9
# A bookie writes each byte twice, and a frozen server keeps some files.
DISK_BYTES = 15e9


def override(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"(\w+):(-\S+|[\w.]+=.*)", text)
    if not match or match[1] not in [*SYSTEMS, "baseline"]:
        raise argparse.ArgumentTypeError("expected SYSTEM:KEY=VALUE or SYSTEM:-OPTION")
    return match[1], match[2]


def parse_arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="two minutes without peers, to check a change")
    add("--baseline", type=Path, metavar="BINARY", help="also compare with this build of Geminga")
    add("--workloads", nargs="+", default=[], metavar="NAME", help="built-in names, or files")
    add("--systems", nargs="+", choices=SYSTEMS, help="default: all")
    add("--parts", nargs="+", choices=PARTS, help="default: all")
    add("--rounds", type=positive(int), default=3, metavar="N", help="default: %(default)s")
    add("--seconds", type=positive(float), metavar="N", help=f"of a run; default: {SECONDS:g}")
    warm_help = "the most that JVMs may warm up for each case; default: %(default)g"
    add(
        "--warm-up",
        type=positive(float),
        default=WARM_UP_SECONDS_MAX,
        metavar="SECONDS",
        help=warm_help,
    )
    set_help = "a server's setting, as in pulsar:KEY=VALUE, or its option, as in kafka:-Xmx8g"
    add("--set", type=override, action="append", default=[], metavar="SYSTEM:...", help=set_help)
    add("--cache", type=Path, default=CACHE, help="for the peers; default: %(default)s")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--out", type=Path, metavar="DIR", help="for the results; default: target/compare/TIME")
    where("--resume", type=Path, metavar="DIR", help="add what these results lack")
    where("--render", type=Path, metavar="DIR", help="only write the report of these results again")
    arguments = parser.parse_args()

    if arguments.quick and (arguments.systems or arguments.parts):
        parser.error("--quick takes no --systems or --parts")
    arguments.systems = arguments.systems or (["geminga"] if arguments.quick else list(SYSTEMS))
    arguments.parts = arguments.parts or (["throughput"] if arguments.quick else PARTS)
    arguments.seconds = arguments.seconds or (QUICK_SECONDS if arguments.quick else SECONDS)
    for name, _ in arguments.set:
        if name not in arguments.systems and not (name == "baseline" and arguments.baseline):
            parser.error(f"--set names {name}, which is not being run")
    return arguments


def choose_systems(arguments: argparse.Namespace, machine: Machine) -> dict[str, System]:
    def setup(name: str) -> Setup:
        overrides = [each for system, each in arguments.set if system == name]
        registries = Registries(arguments.cache.resolve(), machine.cpus)
        return Setup(machine, registries, arguments.warm_up, overrides)

    systems = {
        name: make(setup(name)) for name, make in SYSTEMS.items() if name in arguments.systems
    }
    if arguments.baseline:
        systems["baseline"] = Geminga(setup("baseline"), executable(arguments.baseline))
    return systems


def conditions(arguments: argparse.Namespace, machine: Machine) -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "kernel": platform.release(),
        "server's CPUs": cpu_list(machine.server_cpus),
        "load's CPUs": cpu_list(machine.load_cpus),
        "seconds a run": arguments.seconds,
        "seconds of warm-up at most": arguments.warm_up,
        "changed settings": " ".join(map(":".join, arguments.set)) or "none",
    }


def continued(saved: Results, new: Results) -> Results:
    """Runs under other conditions must not end up in one median."""
    for part in ("conditions", "versions", "workloads"):
        before = getattr(saved, part)
        for key, value in getattr(new, part).items():
            if before.setdefault(key, value) != value:
                raise MeasurementError(f"cannot resume: {key} was {before[key]}, and is {value}")
    return saved


def conclude(results: Results, directory: Path, others: list[Figure]) -> bool:
    met = show(others + verdicts.figures(results), as_json=False)
    say(f"The report is {directory / 'report.html'}")
    if results.failures:
        raise MeasurementError("not measured: " + "; ".join(results.failures))
    return met


def compare(arguments: argparse.Namespace) -> bool:
    if arguments.render:
        results = Results.read(arguments.render)
        report.write(results, arguments.render)
        return conclude(results, arguments.render, [])

    workloads = workload.select(arguments.workloads)
    if arguments.quick and not arguments.workloads:
        workloads = [each for each in workloads if each.quick]
    directory = arguments.resume or arguments.out or TARGET / time.strftime("compare/%F-%H%M%S")
    if not arguments.resume and (directory / FILE).exists():
        raise MeasurementError(f"{directory} holds results already; --resume adds to them")
    saved = Results.read(directory) if arguments.resume else None
    with_floor = arguments.quick and not arguments.baseline
    require("chrt", *(["fio"] if with_floor else []))

    with claimed(arguments, DISK_BYTES) as machine:
        systems = choose_systems(arguments, machine)
        versions = {name: system.fetch() for name, system in systems.items()}
        results = Results(conditions(arguments, machine), versions, {w.name: w for w in workloads})
        results = continued(saved, results) if saved else results
        directory.mkdir(parents=True, exist_ok=True)
        pace = Pace(arguments.seconds, RUN_BYTES)
        rounds = Comparison(
            machine, systems, results, lambda: results.save(directory), arguments.rounds, pace
        )
        try:
            rounds.run(workloads, arguments.parts)
        finally:
            results.save(directory)
            report.write(results, directory)
        if not (results.runs or results.idle_mib or results.failures):
            raise MeasurementError("these systems, workloads and parts leave nothing to run")
        return conclude(results, directory, floor.guards(machine) if with_floor else [])


def main() -> int:
    arguments = parse_arguments()
    return exit_status(lambda: compare(arguments))
