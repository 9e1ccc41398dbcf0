"""Geminga: standalone, as a cluster, or only its bookies. Each run gets a new server."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..generator import Generator
from ..jvm import Jdk
from ..machine import HOST, Machine, require
from ..process import Command, MeasurementError, cpu_list, json_from, run
from ..server import Server, answers, empty_server
from ..traffic import Pace, Traffic, from_report
from ..warmth import WARM_UP_SECONDS, Client, repeat_until_warm
from ..workload import Workload
from .base import Setup, System
from .pulsar import class_path_of, load_with_java

POLL_SECONDS = 0.002


def node_flags(machine: Machine, directory: Path, http_port: int) -> Command:
    flags: Command = ["--data-dir", directory, "--bind", HOST, "--http-port", http_port]
    cpus = machine.server_cpus
    return [*flags, "--log-level", "warn", "--shards", len(cpus), "--cpus", cpu_list(cpus)]


@contextmanager
def standalone(machine: Machine, *flags: str, binary: Path | None = None) -> Iterator[Server]:
    with empty_server(machine) as server:
        port, server.http_port = machine.free_port(), machine.free_port()
        server.address = f"pulsar://{HOST}:{port}"
        common = node_flags(machine, server.directory / "data", server.http_port)
        command: Command = [binary or machine.binary, "standalone", "--port", port, *common, *flags]
        server.spawn(machine.server_cpus, command)
        server.wait_for(
            partial(answers, server.http_port, "/admin/v2/brokers/health"), interval=POLL_SECONDS
        )
        yield server


@contextmanager
def cluster(
    machine: Machine, binary: Path, workload: Workload, flags: Sequence[str]
) -> Iterator[Server]:
    """A node for each bookie, all on the server's CPUs."""
    with empty_server(machine) as server:
        peer_ports = [machine.free_port() for _ in range(workload.bookies)]
        http_ports = [machine.free_port() for _ in peer_ports]
        server.address = server.metadata = f"coord://{HOST}:{peer_ports[0]}"
        server.http_port = http_ports[0]
        if workload.transport == "quic":
            flags = [*quic_flags(machine, server.directory), *flags]
        for index, peer_port in enumerate(peer_ports):
            roles = "bookie,coord" if index == 0 else "bookie"
            own = [*node_flags(machine, server.directory / f"node{index}", http_ports[index])]
            own += ["--metadata", server.metadata, "--peer-port", peer_port]
            own += ["--shard-port-base", machine.free_port(len(machine.server_cpus))]
            if workload.layer == "broker":
                roles, port = f"broker,{roles}", machine.free_port()
                own += ["--port", port, "--set", f"cluster.quorum={workload.quorum}"]
                server.address = f"pulsar://{HOST}:{port}"
            server.spawn(machine.server_cpus, [binary, "node", "--roles", roles, *own, *flags])
        server.wait_for(lambda: all(answers(port, "/status.html") for port in http_ports))
        yield server


def certify(machine: Machine, directory: Path, hosts: Sequence[str] = (HOST,)) -> None:
    """Writes ca.pem, node.pem and node.key, which all servers share."""
    require("openssl")
    issued = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    names = ",".join(f"IP:{host}" for host in hosts)
    for name, options in [("ca", ""), ("node", f"{issued} -addext subjectAltName={names}")]:
        request = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        files = f"-subj /CN={name} -out {name}.pem -keyout {name}.key"
        run(machine.load_cpus, f"{request} {files} {options}".split(), cwd=directory)


def quic_flags(machine: Machine, directory: Path) -> list[str]:
    certify(machine, directory)
    settings = ["transport=quic", "ca_file=ca.pem", "cert_file=node.pem", "key_file=node.key"]
    return [f"--set=peer.{setting}" for setting in settings]


def check_copies(server: Server, workload: Workload, traffic: Traffic) -> None:
    """A writer may leave a slow bookie behind, which would spare the run that bookie's work."""
    server.settle(0.2)
    copies = server.total("io", "write_bytes") / (traffic.messages * workload.size)
    if copies < workload.quorum_sizes[1]:
        raise MeasurementError(f"a bookie was left behind: {copies:.2f} copies were written")


class Geminga(System):
    def __init__(self, setup: Setup, binary: Path | None = None) -> None:
        super().__init__(setup)
        self.binary = binary or self.machine.binary
        self.client: Client | None = None
        self.warmed: set[str] = set()

    def fetch(self) -> str:
        with self.binary.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
        return f"{run(self.machine.load_cpus, [self.binary, '--version']).strip()} ({digest})"

    def cannot(self, workload: Workload) -> str | None:
        return None

    def start(self, workload: Workload) -> AbstractContextManager[Server]:
        flags = [f"--set={key}={value}" for key, value in self.setup.settings.items()]
        flags += self.setup.options
        if workload.layer == "broker" and workload.bookies == 1:
            return standalone(self.machine, *flags, binary=self.binary)
        return cluster(self.machine, self.binary, workload, flags)

    @contextmanager
    def turn(self, workload: Workload, pace: Pace | None) -> Iterator[Server]:
        if pace and pace.java_client and workload.name not in self.warmed:
            self.warm_up_client(workload, replace(pace, seconds=WARM_UP_SECONDS))
        with self.start(workload) as server:
            server.settle(0.2)
            yield server

    def warm_up_client(self, workload: Workload, pace: Pace) -> None:
        def once() -> bool:
            with self.start(workload) as server:
                self.load(server, workload, pace)
            return True

        client = self.client or Client(self.machine, Jdk.find(), class_path_of(self.setup))
        self.client = client
        repeat_until_warm(
            self.machine, lambda: client.children, once, self.setup.warm_up_seconds_max
        )
        self.warmed.add(workload.name)

    def load(self, server: Server, workload: Workload, pace: Pace) -> Traffic:
        if workload.layer == "ledger":
            return self.load_ledgers(server, workload, pace)
        if pace.java_client:
            assert self.client
            return load_with_java(self.client, server, next(self.topics), workload, pace)
        traffic = Generator(self.machine, server).load(next(self.topics), workload, pace)
        if workload.bookies > 1:
            check_copies(server, workload, traffic)
        return traffic

    def load_ledgers(self, server: Server, workload: Workload, pace: Pace) -> Traffic:
        ensemble, write, ack = workload.quorum_sizes
        cpus = self.machine.load_cpus
        flags: Command = [
            *("--json", "--cpus", cpu_list(cpus), "--metadata", server.address),
            *("--ensemble", ensemble, "--write-quorum", write, "--ack-quorum", ack),
            *("--ledgers", workload.partitions, "--size", workload.size),
            *("--in-flight", workload.window),
            *("--duration", f"{pace.seconds:f}s", "--entries", pace.messages_max(workload)),
        ]
        report = json_from(cpus, [self.machine.binary, "perf", "ledger", *flags])
        if report["degraded"]:
            raise MeasurementError("a bookie was left behind, so fewer copies were written")
        return from_report(report)

    def stop(self) -> None:
        if self.client:
            self.client.stop()
        self.warmed.clear()
