"""The order of a comparison: for each case, the systems take turns, round after round."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from . import disk
from .jvm import compiler_seconds
from .machine import Machine
from .process import MeasurementError, say
from .results import Case, Results, Run
from .systems.base import System
from .traffic import Pace
from .usage import sampled
from .workload import Workload

SYNC_CHECK_SECONDS = 1
IDLE_SECONDS = 5
# Those that Pulsar's clients can load.
PULSAR_PROTOCOL = ("geminga", "baseline", "pulsar")


@dataclass
class Comparison:
    machine: Machine
    systems: Mapping[str, System]
    results: Results
    save: Callable[[], None]
    rounds: int
    pace: Pace

    def run(self, workloads: Sequence[Workload], parts: Sequence[str]) -> None:
        # Those that need the same servers come together, since a JVM is slow to warm up.
        kind = None
        self.results.failures["the rest"] = "it was interrupted; --resume finishes it"
        try:
            if "idle" in parts:
                self.measure_idle()
            for workload in sorted(workloads, key=server_kind):
                if kind != (kind := server_kind(workload)):
                    self.stop()
                for case in cases(workload, parts, "pulsar" in self.systems):
                    self.alternate(workload, case)
            del self.results.failures["the rest"]
        finally:
            self.stop()

    def stop(self) -> None:
        for system in self.systems.values():
            system.stop()

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A failure is recorded, and the comparison goes on."""
        self.results.failures.pop(what, None)
        try:
            yield
        except (MeasurementError, OSError) as error:
            self.results.failures[what] = str(error)
            say(f"{what} FAILED: {error}")
        self.save()

    def entrants(self, workload: Workload, case: Case) -> list[str]:
        names = []
        for name, system in self.systems.items():
            if reason := system.cannot(workload):
                self.results.absences.setdefault(workload.name, {})[name] = reason
            elif name in PULSAR_PROTOCOL or case == Case(workload.name):
                names.append(name)
        return names

    def alternate(self, workload: Workload, case: Case) -> None:
        pace = replace(self.pace, java_client=case.java_client)
        if case.half_rate:
            pace = replace(pace, rate=self.results.half_rate(case))
            with self.attempt(str(case)):
                if pace.rate is None:
                    raise MeasurementError("Pulsar's top rate is not known")
            if pace.rate is None:
                return
        names = self.entrants(workload, case)
        for number in range(self.rounds):
            # The order turns, so that none always follows the same one.
            first = number % max(len(names), 1)
            for name in names[first:] + names[:first]:
                if all(run.round != number for run in self.results.of(case, name)):
                    with self.attempt(f"{case}: {name}, round {number + 1}"):
                        self.check_syncs(name, workload)
                        self.measure(name, workload, case, number, pace)

    def measure(self, name: str, workload: Workload, case: Case, number: int, pace: Pace) -> None:
        system = self.systems[name]
        with system.turn(workload, pace) as server:
            compiled = sum(map(compiler_seconds, server.children))
            with sampled(self.machine, server, bool(pace.rate or workload.rate)) as usage:
                traffic = system.load(server, workload, pace)
            compiled = sum(map(compiler_seconds, server.children)) - compiled
            resident_mib = server.resident_mib()
        used = usage.between(traffic.start, traffic.start + traffic.seconds)
        run = Run(
            *(case, name, number, traffic.messages, traffic.seconds),
            server_cpu_seconds=used.server_cpu_seconds,
            load_busy=max(0, 1 - used.load_idle_seconds / used.time),
            resident_mib=resident_mib,
            compiling=compiled / (usage.samples[-1].time - usage.samples[0].time),
            target_rate=pace.rate,
            publish=traffic.publish,
            end_to_end=traffic.end_to_end,
            timeline=traffic.timeline,
        )
        self.results.runs.append(run)
        tail = f", p99 {run.publish['p99_us']:,.0f} µs" if run.publish else ""
        rates = f"{run.rate():,.0f} a second, {run.per_cpu_second():,.0f} a CPU-second"
        say(f"{time.strftime('%X')} {case}: {name}: {rates}{tail}")

    def check_syncs(self, name: str, workload: Workload) -> None:
        """With one message in flight no two can share a sync, so the disk must see one for each."""
        server_name = f"{name}, {workload.layer}, {workload.quorum}"
        if server_name not in self.results.syncs:
            layer, quorum = workload.layer, workload.quorum
            probe = Workload("one-in-flight", "", 1024, layer, in_flight=1, quorum=quorum)
            system = self.systems[name]
            with system.turn(probe, None) as server:
                before = disk.syncs(server.directory)
                traffic = system.load(server, probe, replace(self.pace, seconds=SYNC_CHECK_SECONDS))
                each = (disk.syncs(server.directory) - before) / traffic.messages
            if each < 1:
                raise MeasurementError(
                    f"it acknowledges without syncing: {each:.2f} syncs a message"
                )
            self.results.syncs[server_name] = each

    def measure_idle(self) -> None:
        empty = Workload("idle", "", 1024)
        for number in range(self.rounds):
            for name in (name for name in self.systems if name in PULSAR_PROTOCOL):
                if len(figures := self.results.idle_mib.setdefault(name, [])) > number:
                    continue
                with self.attempt(f"idle: {name}"), self.systems[name].start_idle(empty) as server:
                    time.sleep(IDLE_SECONDS)
                    server.check_alive()
                    figures.append(server.resident_mib())
                    say(f"{time.strftime('%X')} idle: {name}: {figures[-1]:,.0f} MiB")


def server_kind(workload: Workload) -> tuple[str, str]:
    return workload.layer, workload.quorum


def cases(workload: Workload, parts: Sequence[str], has_pulsar: bool) -> Iterator[Case]:
    has_latency = "latency" in parts and workload.half_rate and has_pulsar
    for java_client in (False, True):
        if java_client and not ("java" in parts and workload.java_client):
            continue
        if java_client or has_latency or "throughput" in parts:
            yield Case(workload.name, java_client)
        if has_latency:
            yield Case(workload.name, java_client, half_rate=True)
