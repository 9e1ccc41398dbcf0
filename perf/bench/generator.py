"""Loads a server that speaks Pulsar's protocol, with `geminga perf run`."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from .machine import HOST, MIB, Machine
from .process import Child, Command, MeasurementError, cpu_list, json_from, output_of, piped
from .server import Server
from .traffic import Pace, Traffic, from_report
from .workload import Workload

BATCHED = ("--batch-bytes", "128KiB")


@dataclass(frozen=True)
class Cued:
    """A load that is warming up, and is measured from `begin` to `end`."""

    child: Child

    def begin(self) -> None:
        print(file=self.child.stdin, flush=True)

    def end(self) -> Any:
        return json.loads(output_of(self.child))


@dataclass(frozen=True)
class Generator:
    machine: Machine
    server: Server

    def command(self, flags: Command, politely: bool) -> Command:
        """A polite run yields its CPUs at once to another, whose latency is being measured."""
        run: Command = [self.machine.binary, "perf", "run", "--json", "--url", self.server.address]
        return [*(["chrt", "--idle", "0"] if politely else []), *run, *flags]

    def run(self, *flags: str | int, politely: bool = False) -> Any:
        cpus = self.machine.load_cpus
        return json_from(cpus, self.command(["--cpus", cpu_list(cpus), *flags], politely))

    @contextmanager
    def cued(self, *flags: str | int, politely: bool = False) -> Iterator[Cued]:
        # Without --cpus it sleeps between sends, which leaves time for a polite run.
        command = self.command(["--cued", *flags], politely)
        # The pipe holds hours of progress, which is read only at the end.
        with piped(self.machine.load_cpus, command, stdin=subprocess.PIPE, pipesize=MIB) as child:
            assert child.stderr
            # A line of progress comes each second.
            while "confirmed" not in (line := child.stderr.readline()):
                if not line or line.startswith("error"):
                    raise MeasurementError(f"the load did not start: {line.strip()}")
            yield Cued(child)

    def load(self, topic: str, workload: Workload, pace: Pace) -> Traffic:
        if workload.backlog:
            return self.drain_under_load(topic, workload, workload.backlog // workload.size)
        flags = [*self.shape(topic, workload), "--messages", pace.messages_max(workload)]
        flags += ["--warm-up", f"{pace.warm_up_seconds}s", "--duration", f"{pace.seconds:f}s"]
        flags += ["--rate", pace.rate] if pace.rate else []
        return from_report(self.run(*flags), workload.subscriptions)

    def drain_under_load(self, topic: str, workload: Workload, messages: int) -> Traffic:
        """The rate is the drain's, and the latencies are those of the load beside it."""
        assert workload.rate
        backlog = [*self.shape(topic, workload), "--messages", messages]
        self.run("--mode", "backlog", *backlog)
        self.server.settle(1)
        self.server.evict_from_page_cache()
        beside = self.shape(f"{topic}-live", replace(workload, batch_bytes=None, partitions=1))
        with self.cued(*beside, "--rate", workload.rate) as cued:
            cued.begin()
            drain = self.run("--mode", "drain", *backlog)
            live = from_report(cued.end())
        start, seconds = drain["measured_from_unix_ms"] / 1e3, drain["consume"]["seconds"]
        return Traffic(messages, start, seconds, live.publish, live.end_to_end)

    def shape(self, topic: str, workload: Workload) -> list[str | int]:
        flags = {
            "--topic": topic,
            "--admin-url": f"http://{HOST}:{self.server.http_port}",
            "--partitions": workload.partitions,
            "--size": workload.size,
            "--batch-bytes": workload.batch_bytes,
            "--producers": workload.producers,
            "--connections": workload.connections,
            "--in-flight": workload.in_flight,
            "--keys": workload.keys,
            "--subscriptions": workload.subscriptions,
            "--type": workload.subscription_type,
            "--consumers": workload.consumers,
        }
        return [str(word) for pair in flags.items() if pair[1] is not None for word in pair]
