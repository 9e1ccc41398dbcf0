"""Apache Pulsar standalone: a broker, its bookies and a RocksDB metadata store in one JVM."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

from ..generator import Generator
from ..jvm import Jdk, report_in, write_properties
from ..machine import HOST
from ..server import Server, answers, empty_server
from ..traffic import Pace, Traffic, from_report
from ..warmth import Client
from ..workload import Workload
from .base import JavaSystem, Setup
from .bookkeeper import BOOKIE_SETTINGS, SERVER_OPTIONS, holds_no_ledgers

VERSION = "5.0.1"
TOPICS = "persistent/public/default"

# Maven picks the nearest version of each library, where Pulsar's own build picks the newest.
BOMS = ["io.netty:netty-bom:4.2.19.Final", "com.fasterxml.jackson:jackson-bom:2.21.7"]

# Only functions use it, and it asks for a jar of tests that cannot always be had.
UNUSED = "org.apache.distributedlog"

# To be measured idle, it claims no memory before it needs it.
IDLE_OPTIONS = ["-Xmx2g", "-XX:MaxDirectMemorySize=4g", "-XX:+UseG1GC"]
IDLE_SETTINGS = {"dbStorage_writeCacheMaxSizeMb": 16, "dbStorage_readAheadCacheMaxSizeMb": 16}

# docs/benchmarks.md gives the reason for each.
SETTINGS = {
    "clusterName": "standalone",
    "bindAddress": HOST,
    "loadManagerClassName": "org.apache.pulsar.broker.loadbalance.NoopLoadManager",
    "loadBalancerEnabled": "false",
    "brokerDeleteInactiveTopicsEnabled": "false",
    "managedLedgerCacheSizeMB": 1024,
    "maxPendingPublishRequestsPerConnection": 20000,
    "dispatcherMaxReadBatchSize": 1000,
    "maxMessagePublishBufferSizeInMB": 1024,
}


def class_path_of(setup: Setup) -> str:
    broker = f"org.apache.pulsar:pulsar-broker:{VERSION}"
    jars = setup.registries.jars("pulsar", [broker], BOMS, UNUSED)
    return Jdk.find().compile(setup.machine, jars, "PulsarLoad")


def load_with_java(
    client: Client, server: Server, topic: str, workload: Workload, pace: Pace
) -> Traffic:
    server.admin("PUT", f"{TOPICS}/{topic}/partitions", workload.partitions)
    with client.awake() as host:
        lines = host.run(
            *("PulsarLoad", f"url={server.address}", f"topic={topic}", f"size={workload.size}"),
            *(f"batch={workload.batch_messages}", f"subscriptions={workload.subscriptions}"),
            f"window={workload.window * workload.partitions * workload.batch_messages}",
            *(f"rate={pace.rate or 0}", f"warmUp={pace.warm_up_seconds}"),
            *(f"seconds={pace.seconds}", f"messages={pace.messages_max(workload)}"),
        )
    return from_report(report_in(lines), workload.subscriptions)


class Pulsar(JavaSystem):
    @cached_property
    def class_path(self) -> str:
        return class_path_of(self.setup)

    def version(self) -> str:
        return f"Apache Pulsar {VERSION}"

    def cannot(self, workload: Workload) -> str | None:
        return "its ledger layer is BookKeeper" if workload.layer == "ledger" else None

    def start(self, workload: Workload) -> AbstractContextManager[Server]:
        return self.start_with(workload, SERVER_OPTIONS, {})

    def start_idle(self, workload: Workload) -> AbstractContextManager[Server]:
        return self.start_with(workload, IDLE_OPTIONS, IDLE_SETTINGS)

    @contextmanager
    def start_with(
        self, workload: Workload, options: Sequence[str], changes: Mapping[str, object]
    ) -> Iterator[Server]:
        with empty_server(self.machine) as server:
            port, server.http_port = self.machine.free_port(), self.machine.free_port()
            server.address = f"pulsar://{HOST}:{port}"
            ensemble, write, ack = workload.quorum_sizes
            own = {
                "brokerServicePort": port,
                "webServicePort": server.http_port,
                "managedLedgerDefaultEnsembleSize": ensemble,
                "managedLedgerDefaultWriteQuorum": write,
                "managedLedgerDefaultAckQuorum": ack,
            }
            settings = BOOKIE_SETTINGS | SETTINGS | own | dict(changes) | self.setup.settings
            self.launch(
                server,
                options,
                *("org.apache.pulsar.PulsarStandaloneStarter", "-nfw", "-nss"),
                *("--config", write_properties(server.directory / "pulsar.conf", settings)),
                *("--num-bookies", ensemble, "--bookkeeper-port", self.machine.free_port(ensemble)),
            )
            server.wait_for(lambda: answers(server.http_port, f"/admin/v2/{TOPICS}"), interval=0.5)
            yield server

    def load(self, server: Server, workload: Workload, pace: Pace) -> Traffic:
        if pace.java_client:
            return load_with_java(self.client, server, next(self.topics), workload, pace)
        return Generator(self.machine, server).load(next(self.topics), workload, pace)

    def tidy(self, server: Server) -> None:
        for topic in json.loads(server.admin("GET", f"{TOPICS}/partitioned")):
            server.admin("DELETE", f"{TOPICS}/{topic.rpartition('/')[2]}/partitions?force=true")

    def is_empty(self, server: Server) -> bool:
        return holds_no_ledgers(server)
