"""NATS JetStream: one server that syncs every write, loaded by `nats bench`."""

import csv
import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ..machine import HOST
from ..process import Command, MeasurementError, output_of, piped, run
from ..server import Server, empty_server
from ..traffic import Pace, Quotas, Traffic
from ..workload import Workload
from .base import Setup, System

# The newest that Go 1.26 builds.
PACKAGES = ["github.com/nats-io/nats-server/v2@v2.15.3", "github.com/nats-io/natscli/nats@v0.5.1"]

# The server's limit on an atomic batch.
BATCH_MESSAGES_MAX = 1000
# Enough to keep a server busy that syncs each one, and to end within the tool's time-out.
WINDOW_MAX = 500
BATCHING_CLIENTS = 4
CONSUMER_LAG_SECONDS_MAX = 60
CALIBRATION_SECONDS = 1


class Nats(System):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.quotas = Quotas()

    @cached_property
    def programs(self) -> Path:
        return self.setup.registries.go_programs("nats", PACKAGES)

    def fetch(self) -> str:
        return run(self.machine.load_cpus, [self.programs / "nats-server", "--version"]).strip()

    def cannot(self, workload: Workload) -> str | None:
        if workload.layer == "ledger":
            return "it has no ledger layer"
        if workload.bookies > 1:
            return "it is run as one node"
        if workload.keys or workload.consumers > 1:
            return "its tool cannot share a subscription by key"
        if workload.backlog:
            return "its tool cannot time a drain beside another load"
        return None

    @contextmanager
    def start(self, workload: Workload) -> Iterator[Server]:
        with empty_server(self.machine) as server:
            port = self.machine.free_port()
            server.address = f"nats://{HOST}:{port}"
            jetstream = {"store_dir": "data", "sync_interval": "always"} | self.setup.settings
            settings = {"host": HOST, "port": port, "max_payload": 8 << 20, "jetstream": jetstream}
            (server.directory / "nats.conf").write_text(json.dumps(settings))
            command: Command = [
                self.programs / "nats-server",
                "--config",
                "nats.conf",
                *self.setup.options,
            ]
            server.spawn(self.machine.server_cpus, command)
            server.wait_for(lambda: "Server is ready" in server.log())
            yield server

    @contextmanager
    def turn(self, workload: Workload, pace: Pace | None) -> Iterator[Server]:
        for _ in range(4):
            if pace and not self.quotas.is_known(workload):
                with self.start(workload) as server:
                    self.load(server, workload, replace(pace, seconds=CALIBRATION_SECONDS))
        with self.start(workload) as server:
            yield server

    def load(self, server: Server, workload: Workload, pace: Pace) -> Traffic:
        cpus, messages = self.machine.load_cpus, self.quotas.messages(workload, pace)
        tool: Command = [self.programs / "nats", "--no-context", "--server", server.address]
        tool = [*tool, "--timeout", "30s"]
        # A stream has no partitions, so each is one of its subjects.
        stream = ["benchstream", "--subjects", "bench.*", "--storage", "file", "--allow-batch"]
        run(cpus, [*tool, "stream", "add", *stream, "--defaults"])
        common: Command = ["--msgs", messages, "--size", workload.size, "--no-progress"]
        if workload.batch_bytes:
            batch = min(workload.batch_messages, BATCH_MESSAGES_MAX)
            how: Command = ["atomic", "--batch", batch]
            clients = workload.producers * min(workload.window, BATCHING_CLIENTS)
        else:
            how, clients = (
                ["async", "--batch", min(workload.window, WINDOW_MAX)],
                workload.producers,
            )

        with ExitStack() as cleanup:
            files = [server.directory / f"{n}.csv" for n in range(1 + workload.subscriptions)]
            reading: Command = [*tool, "bench", "js", "ordered", *common, "--csv"]
            consumers = [
                cleanup.enter_context(piped(cpus, [*reading, file], stdin=subprocess.DEVNULL))
                for file in files[1:]
            ]
            # For them to attach.
            time.sleep(0.3)
            publishing = ["js", "pub", *how, "bench", "--clients", clients, "--multisubject"]
            publishing += ["--multisubjectmax", workload.partitions]
            run(cpus, [*tool, "bench", *publishing, *common, "--csv", files[0]])
            published = time.time()
            for consumer in consumers:
                output_of(consumer, CONSUMER_LAG_SECONDS_MAX)
        # Each tool times its own messages, from the first to the last.
        spans = [span(file, messages) for file in files]
        return self.quotas.learn(workload, Traffic(messages, published - spans[0], max(spans)))


def span(file: Path, expected: int) -> float:
    with file.open(newline="") as opened:
        rows = list(csv.DictReader(opened))
    # Its count of messages includes those of the protocol, so go by the rate.
    counted = sum(float(row["MsgsPerSec"]) * float(row["DurationSecs"]) for row in rows)
    if not rows or abs(counted - expected) > expected / 100:
        raise MeasurementError(f"nats bench counted {counted:.0f} messages, of {expected}")
    return max(float(row["DurationSecs"]) for row in rows)
