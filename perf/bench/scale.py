"""Measure how one server's costs grow with its topics, consumers and backlog.

The exit status is 1 if a target is missed, and 2 if something could not be measured.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .figure import Figure, medians, show
from .generator import BATCHED, Generator
from .machine import Machine, claimed, exit_status, figures_parser
from .process import json_from, say
from .server import Server, answers
from .systems.geminga import POLL_SECONDS, standalone

# "About ten times", with room for a tree that is one level deeper.
TENFOLD_MAX = 12.5
MEMORY_MIB_MAX = 4096
READY_MS_MAX = 10_000
SAMPLE = 1000

FEW_TOPICS, ACTIVE_TOPICS = 16, 10_000
# What the generator's 16 MiB in flight comes to, and the Java client's 64 MiB.
WINDOWS = (2, 6)
CONSUMERS, MESSAGES_EACH = 10_000, 200
BACKLOG_BYTES = 10**10


def restart(machine: Machine, server: Server) -> float:
    """Kill it and start it with nothing cached. Returns the milliseconds until it is ready."""
    child = server.children.pop()
    child.kill()
    child.wait()
    server.evict_from_page_cache()
    assert isinstance(child.args, list)
    began = time.monotonic()
    server.spawn(machine.server_cpus, child.args[child.args.index(str(machine.binary)) :])
    is_ready = partial(answers, server.http_port, "/admin/v2/brokers/health")
    server.wait_for(is_ready, interval=POLL_SECONDS)
    return (time.monotonic() - began) * 1e3


def tenfold(what: str, count: int, cost_seconds: Callable[[int], float]) -> Figure:
    """Runs the smaller size first."""
    small, large = (cost_seconds(size) * 1e3 for size in (count // 10, count))
    return Figure(f"Server CPU for {what}", "ms", large, small, "a tenth", at_most=TENFOLD_MAX)


def fleet(machine: Machine, topics: int) -> Iterator[Figure]:
    figures: list[Figure] = []

    def hold(count: int) -> float:
        with standalone(machine) as server:

            def step(*words: str | int) -> Any:
                flags: list[str | int] = ["--json", "--url", server.address, "--topics", count]
                return json_from(
                    machine.load_cpus, [machine.binary, "perf", "fleet", *words, *flags]
                )

            created = step("create")
            cost, peak = server.cpu_seconds(), server.peak_mib()
            ready = restart(machine, server)
            checked = step("check", "--sample", SAMPLE)
            peak = max(peak, server.peak_mib())
            say(
                f"{count:,} topics: created in {created['seconds']:.0f} s, "
                f"{server.stored_bytes() / 1e6:,.0f} MB stored; after a kill, "
                f"{checked['topics']:,} served in {checked['seconds']:.1f} s"
            )
        name = f"{count:,} topics"
        figures[:] = [
            Figure(f"{name}: peak memory", "MiB", peak, MEMORY_MIB_MAX, "limit", at_most=1),
            Figure(f"{name}: ready after kill -9", "ms", ready, READY_MS_MAX, "limit", at_most=1),
        ]
        return cost

    yield tenfold(f"creating {topics:,} topics", topics, hold)
    yield from figures


def active(machine: Machine, _: int) -> Iterator[Figure]:
    def rate(topics: int, *flags: str | int) -> float:
        with standalone(machine) as server:
            # The first message of each topic opens a ledger.
            length = ("--warm-up", "6s", "--duration", "8s")
            report = Generator(machine, server).run("--topics", topics, *length, *flags)
        return min(float(report[stage]["messages_per_second"]) for stage in ("publish", "consume"))

    def figure(kind: str, few: float, *flags: str | int) -> Figure:
        name, many = f"{ACTIVE_TOPICS:,} active topics, {kind}", rate(ACTIVE_TOPICS, *flags)
        return Figure(name, "msg/s", many, few, f"{FEW_TOPICS} topics", at_least=0.5)

    yield figure("batched", rate(FEW_TOPICS, *BATCHED), *BATCHED)
    few = rate(FEW_TOPICS)
    for window in WINDOWS:
        yield figure(f"unbatched, {window} in flight on each", few, "--in-flight", window)


def consumers(machine: Machine, _: int) -> Iterator[Figure]:
    for kind in ("shared", "key-shared"):

        def serve(count: int, kind: str = kind) -> float:
            messages = count * MESSAGES_EACH
            flags = ("--type", kind, "--consumers", count, "--keys", messages, "--size", 100)
            with standalone(machine) as server:
                before = server.cpu_seconds()
                Generator(machine, server).run(*flags, "--messages", messages)
                return server.cpu_seconds() - before

        yield tenfold(f"{CONSUMERS:,} {kind} consumers", CONSUMERS, serve)


def backlog(machine: Machine, _: int) -> Iterator[Figure]:
    def fill_and_drain(size: int) -> float:
        flags = ("--topics", FEW_TOPICS, "--bytes", size, *BATCHED)
        with standalone(machine) as server:
            Generator(machine, server).run("--mode", "backlog", *flags)
            filling = server.cpu_seconds()
            restart(machine, server)
            Generator(machine, server).run("--mode", "drain", *flags)
            return filling + server.cpu_seconds()

    yield tenfold(f"a {BACKLOG_BYTES / 1e9:g} GB backlog", BACKLOG_BYTES, fill_and_drain)


PARTS = {"active": active, "consumers": consumers, "backlog": backlog, "fleet": fleet}


def measure(arguments: argparse.Namespace) -> bool:
    with claimed(arguments, 2 * BACKLOG_BYTES) as machine:

        def take() -> Iterator[Figure]:
            for name in arguments.only:
                yield from PARTS[name](machine, arguments.topics)

        return show(medians(take, arguments.rounds), arguments.json)


def main() -> int:
    parser = figures_parser(__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    topics_help = "of the fleet, and at least 10; default: %(default)s"
    add("--topics", type=int, default=1_000_000, metavar="N", help=topics_help)
    arguments = parser.parse_args()
    if arguments.topics < 10:
        parser.error("--topics must be at least 10")
    return exit_status(lambda: measure(arguments))
