"""Measure a one-shard server against what this machine's disk and loopback can do at all.

The server has one CPU and the load another. Messages are 1 KiB, and each run lasts 30 s or 10 GB,
whichever comes first. The floor and the server are measured in turns, and their medians compared.
The exit status is 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .disk import finish_work
from .figure import Figure, medians, show
from .generator import BATCHED, Generator
from .machine import HOST, MIB, Machine, claimed, exit_status, figures_parser, positive, require
from .process import MeasurementError, json_from, say
from .server import START_SECONDS_MAX, Server
from .systems.geminga import standalone

MESSAGE_BYTES = 1024
RECEIPT_BYTES = 32
MEMORY_BUDGET_MIB = 512
# Longer than the mover waits before it starts.
QUIET_SECONDS = 2
SECONDS, QUICK_SECONDS = 30, 5
BYTES_A_SECOND = 10**10 / SECONDS


@dataclass(frozen=True)
class Bounds:
    batched: float
    unbatched: float
    latency: float
    read_back: float


TARGETS = Bounds(batched=0.8, unbatched=0.4, latency=1.25, read_back=1)
# For one short round, which may be a third off on a virtual machine.
GUARDS = Bounds(batched=0.5, unbatched=0.25, latency=1.7, read_back=0.6)


def answer_messages(cpus: Sequence[int], port: int) -> None:
    os.sched_setaffinity(0, cpus)
    with socket.create_connection((HOST, port)) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        receipt = bytes(RECEIPT_BYTES)
        while peer.recv(MESSAGE_BYTES, socket.MSG_WAITALL):
            peer.send(receipt)


@dataclass
class Bench:
    machine: Machine
    seconds: int
    bounds: Bounds

    def __post_init__(self) -> None:
        self.machine = replace(self.machine, server_cpus=self.machine.server_cpus[:1])
        self.run_bytes = int(self.seconds * BYTES_A_SECOND)

    def fio(self, *options: str) -> Any:
        common = ["--name=floor", "--rw=write", "--direct=1", "--sync=dsync", "--iodepth=1"]
        file = "--filename=" + str(self.machine.scratch / "fio").replace(":", "\\:")
        command = ["fio", "--output-format=json", *common, file, *options]
        result = json_from(self.machine.server_cpus, command)
        finish_work(self.machine.scratch)
        return result["jobs"][0]["write"]

    def disk_mb_per_second(self) -> float:
        size = f"--size={self.run_bytes // MIB * MIB}"
        return (
            float(self.fio("--bs=1M", size, f"--runtime={self.seconds}", "--unlink=1")["bw_bytes"])
            / 1e6
        )

    def synced_write_us(self) -> float:
        self.fio("--bs=1M", "--size=256M")
        timed = [f"--runtime={self.seconds}", "--time_based", "--lat_percentiles=1"]
        result = self.fio("--bs=4k", "--size=256M", *timed, "--unlink=1")
        return float(result["lat_ns"]["percentile"]["50.000000"]) / 1e3

    def round_trip_us(self) -> float:
        """The median for a message out and a receipt back, between the two CPUs."""
        with socket.create_server((HOST, 0)) as listener:
            listener.settimeout(START_SECONDS_MAX)
            arguments = (self.machine.server_cpus, listener.getsockname()[1])
            context = multiprocessing.get_context("fork")
            echo = context.Process(target=answer_messages, args=arguments, daemon=True)
            echo.start()
            peer, _ = listener.accept()
        with peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            message, times = bytes(MESSAGE_BYTES), []
            for _ in range(50_000):
                start = time.perf_counter_ns()
                peer.send(message)
                peer.recv(RECEIPT_BYTES, socket.MSG_WAITALL)
                times.append(time.perf_counter_ns() - start)
        echo.join()
        return statistics.median(times) / 1e3

    def load(self, server: Server, mode: str, *flags: str) -> Any:
        sizes = ["--size", str(MESSAGE_BYTES), "--bytes", str(self.run_bytes)]
        report = Generator(self.machine, server).run("--mode", mode, *sizes, *flags)
        return report["consume" if mode == "drain" else "publish"]

    def publish(self, *flags: str) -> Any:
        with standalone(self.machine) as server:
            return self.load(server, "publish", "--duration", f"{self.seconds}s", *flags)

    def throughput(self, name: str, at_least: float, *flags: str) -> Iterator[Figure]:
        disk = self.disk_mb_per_second()
        rate = self.publish(*flags)["bytes_per_second"] / 1e6
        yield Figure(name, "MB/s", rate, disk, "fio, 1 MiB writes", at_least=at_least)

    def batched(self) -> Iterator[Figure]:
        return self.throughput("Publish, 128 KiB batches", self.bounds.batched, *BATCHED)

    def unbatched(self) -> Iterator[Figure]:
        return self.throughput("Publish, unbatched", self.bounds.unbatched)

    def latency(self) -> Iterator[Figure]:
        write, trip = self.synced_write_us(), self.round_trip_us()
        say(f"A synced 4 KiB write takes {write:.0f} µs, and a round trip {trip:.0f} µs")
        median = self.publish("--in-flight", "1")["latency"]["p50_us"]
        name, parts = "Median receipt, one in flight", "fio, 4 KiB write + loopback"
        yield Figure(name, "µs", median, write + trip, parts, at_most=self.bounds.latency)

    def backlog(self) -> Iterator[Figure]:
        flags = [f"--memory={MEMORY_BUDGET_MIB}MiB", "--set=storage.reorder_delay_ms=500"]
        with standalone(self.machine, *flags) as server:
            written = self.load(server, "backlog", "--topics", "16", *BATCHED)
            # A mover that would rewrite the backlog gets the time to, and its bytes count.
            server.settle(QUIET_SECONDS)
            read = self.load(server, "drain", "--topics", "16")
            server.settle(QUIET_SECONDS)
            disk, peak = server.total("io", "write_bytes") / 1e6, server.peak_mib()
        payload = written["payload_bytes"] / 1e6
        if disk < payload:
            raise MeasurementError("/proc counts fewer bytes written than were published")
        yield Figure("Backlog, bytes to disk", "MB", disk, payload, "payload", at_most=1.15)
        rates = read["bytes_per_second"] / 1e6, written["bytes_per_second"] / 1e6
        yield Figure(
            "Backlog, read back", "MB/s", *rates, "written at", at_least=self.bounds.read_back
        )
        yield Figure("Backlog, peak memory", "MiB", peak, MEMORY_BUDGET_MIB, "budget", at_most=1)

    def start(self) -> Iterator[Figure]:
        began = time.monotonic()
        with standalone(self.machine) as server:
            ready_ms = (time.monotonic() - began) * 1e3
            # Whatever start-up has put off counts towards its memory too.
            server.settle(QUIET_SECONDS)
            peak = server.peak_mib()
        yield Figure("Empty server, ready after", "ms", ready_ms, 500, "limit", at_most=1)
        yield Figure("Empty server, peak memory", "MiB", peak, 64, "limit", at_most=1)


PARTS: dict[str, Callable[[Bench], Iterator[Figure]]] = {
    part.__name__: part
    for part in (Bench.start, Bench.latency, Bench.batched, Bench.unbatched, Bench.backlog)
}


def guards(machine: Machine) -> list[Figure]:
    bench = Bench(machine, QUICK_SECONDS, GUARDS)
    return [figure for part in PARTS.values() for figure in part(bench)]


def measure(arguments: argparse.Namespace) -> bool:
    require("fio")
    with claimed(arguments, 1.5 * arguments.seconds * BYTES_A_SECOND) as machine:
        bench = Bench(machine, arguments.seconds, GUARDS if arguments.quick else TARGETS)
        figures = medians(
            lambda: (figure for name in arguments.only for figure in PARTS[name](bench)),
            arguments.rounds,
        )
    return show(figures, arguments.json)


def main() -> int:
    parser = figures_parser(__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    quick_help = f"one round of {QUICK_SECONDS} s runs, held to looser bounds: about a minute"
    add("--quick", action="store_true", help=quick_help)
    parser.set_defaults(rounds=None)
    seconds_help = f"of a run, whose bytes are in proportion; default: {SECONDS}"
    add("--seconds", type=positive(int), metavar="N", help=seconds_help)
    arguments = parser.parse_args()
    arguments.rounds = arguments.rounds or (1 if arguments.quick else 3)
    arguments.seconds = arguments.seconds or (QUICK_SECONDS if arguments.quick else SECONDS)
    return exit_status(lambda: measure(arguments))
