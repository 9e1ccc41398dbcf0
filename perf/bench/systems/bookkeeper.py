"""Apache BookKeeper: bookies and their ZooKeeper in one JVM, loaded by its own client."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from ..jvm import report_in, write_properties
from ..machine import HOST
from ..server import Server, empty_server
from ..traffic import Pace, Traffic, from_report
from ..workload import Workload
from .base import JavaSystem

VERSION = "4.18.2"

ARTIFACTS = [
    f"org.apache.bookkeeper:bookkeeper-server:{VERSION}",
    # ZooKeeper's server needs these two, and our load the last.
    "io.dropwizard.metrics:metrics-core:4.2.39",
    "org.xerial.snappy:snappy-java:1.1.10.8",
    "org.hdrhistogram:HdrHistogram:2.2.2",
]

# These and the settings are also Pulsar's. docs/benchmarks.md gives the reason for each.
SERVER_OPTIONS = [
    *("-Xms4g", "-Xmx4g", "-XX:MaxDirectMemorySize=6g", "-XX:+UseZGC"),
    *("-XX:+AlwaysPreTouch", "-XX:+UseTransparentHugePages"),
]

BOOKIE_SETTINGS: dict[str, object] = {
    "advertisedAddress": HOST,
    "listeningInterface": "lo",
    "allowLoopback": "true",
    "journalSyncData": "true",
    "journalWriteData": "true",
    "journalFlushWhenQueueEmpty": "true",
    "journalMaxGroupWaitMSec": 1,
    "journalFormatVersionToWrite": 6,
    "journalAlignmentSize": 4096,
    "journalMaxBackups": 0,
    "journalMaxSizeMB": 256,
    "ledgerStorageClass": "org.apache.bookkeeper.bookie.storage.ldb.DbLedgerStorage",
    "dbStorage_writeCacheMaxSizeMb": 512,
    "dbStorage_readAheadCacheMaxSizeMb": 256,
    "dbStorage_readAheadCacheBatchSize": 1000,
    "numAddWorkerThreads": 0,
    "maxPendingAddRequestsPerThread": 100000,
    "maxPendingReadRequestsPerThread": 100000,
    "flushInterval": 60000,
    "flushEntrylogBytes": 8 << 20,
    "logSizeLimit": 256 << 20,
    "gcWaitTime": 1000,
    "minorCompactionInterval": 0,
    "majorCompactionInterval": 0,
}

# What each bookie keeps in any case: its open journal and entry log, and its last of each.
KEPT_BYTES = 1100 << 20


def holds_no_ledgers(server: Server) -> bool:
    bookies = sum(file.name.startswith("lastMark") for file in server.files()) or 1
    return server.stored_bytes() < bookies * KEPT_BYTES


class BookKeeper(JavaSystem):
    @cached_property
    def class_path(self) -> str:
        jars = self.setup.registries.jars("bookkeeper", ARTIFACTS)
        return self.jdk.compile(self.machine, jars, "Bookies", "LedgerLoad")

    def version(self) -> str:
        return f"Apache BookKeeper {VERSION}"

    def cannot(self, workload: Workload) -> str | None:
        return None if workload.layer == "ledger" else "it has no broker"

    @contextmanager
    def start(self, workload: Workload) -> Iterator[Server]:
        with empty_server(self.machine) as server:
            port = self.machine.free_port()
            server.address = f"zk+hierarchical://{HOST}:{port}/ledgers"
            own = {"metadataServiceUri": server.address}
            settings = BOOKIE_SETTINGS | own | self.setup.settings
            file = write_properties(server.directory / "bookie.conf", settings)
            ports = [self.machine.free_port() for _ in range(workload.bookies)]
            self.launch(server, SERVER_OPTIONS, "Bookies", file, port, *ports)
            server.wait_for(lambda: "BOOKIES READY" in server.log())
            yield server

    def load(self, server: Server, workload: Workload, pace: Pace) -> Traffic:
        ensemble, write, ack = workload.quorum_sizes
        with self.client.awake() as host:
            lines = host.run(
                *("LedgerLoad", f"url={server.address}", f"ledgers={workload.partitions}"),
                *(f"ensemble={ensemble}", f"writeQuorum={write}", f"ackQuorum={ack}"),
                *(f"size={workload.size}", f"window={workload.window * workload.partitions}"),
                *("rate=0", "warmUp=0", f"seconds={pace.seconds}"),
                f"messages={pace.messages_max(workload)}",
            )
        return from_report(report_in(lines))

    def tidy(self, server: Server) -> None:
        """The load deletes its own ledgers."""

    def is_empty(self, server: Server) -> bool:
        return holds_no_ledgers(server)
