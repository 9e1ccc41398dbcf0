"""The processes of a run: three nodes, another cluster, some load and Prometheus, on loopback."""

import json
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
PATIENCE_SECONDS = 20
DEPLOY = Path(__file__).resolve().parents[2] / "deploy"

Child = subprocess.Popen[bytes]


class Failure(Exception):
    """The run did not show what it was meant to."""


def eventually(problems: Callable[[], list[str]]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while left := problems():
        if time.monotonic() > deadline:
            raise Failure("\n".join(left))
        time.sleep(0.2)


def fetch(address: str, path: str, method: str = "GET", body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://{address}{path}", data, headers, method=method)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=PATIENCE_SECONDS) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        raise Failure(f"{method} {path} got {error.code}: {error.read()[:300]!r}") from None
    except OSError as error:
        raise Failure(f"{method} {path} at {address} failed: {error}") from None


def wait_for(address: str, path: str) -> None:
    def problems() -> list[str]:
        try:
            fetch(address, path)
        except Failure as failure:
            return [str(failure)]
        return []

    eventually(problems)


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Processes(ExitStack):
    """Ends them all with its `with` block, and on a failure shows the ends of their logs."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory

    def start(self, name: str, *command: object) -> Child:
        # The kernel ends it if this process is killed.
        words = ["setpriv", "--pdeathsig", "KILL", *map(str, command)]
        with (self.directory / f"{name}.log").open("wb") as log:
            child = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.enter_context(child)
        self.callback(child.kill)
        return child

    def last_words(self) -> str:
        logs = sorted(self.directory.glob("*.log"))
        ends = ((log, log.read_text(errors="replace").splitlines()[-4:]) for log in logs)
        return "\n".join(f"{log.stem}: {line[:300]}" for log, lines in ends for line in lines)


class Cluster:
    def __init__(self, processes: Processes, binary: Path) -> None:
        self.processes, self.binary = processes, binary
        ports = free_ports(9)
        clients, admins, peers = ports[:3], ports[3:6], ports[6:]
        self.url = f"pulsar://{HOST}:{clients[0]}"
        self.addresses = [f"{HOST}:{port}" for port in admins]
        self.nodes = [
            processes.start(
                f"node{index}",
                binary,
                "node",
                "--roles=broker,bookie,coord",
                f"--metadata=coord://{','.join(f'{HOST}:{port}' for port in peers)}",
                f"--data-dir={processes.directory / f'node{index}'}",
                f"--bind={HOST}",
                f"--port={clients[index]}",
                f"--http-port={admins[index]}",
                f"--peer-port={peers[index]}",
                "--cluster-name=watched",
                "--shards=1",
                "--set=metrics.level=all",
                "--set=storage.segment_bytes=4MiB",
                "--set=storage.reserve_bytes=8MiB",
                "--set=log.rollover_entries=100",
            )
            for index in range(3)
        ]
        for address in self.addresses:
            wait_for(address, "/status.html")
        eventually(self.missing_bookies)
        self.peer = self.start_peer()

    def start_peer(self) -> str:
        """Another cluster, to replicate to. Gives its HTTP address."""
        port, http_port = free_ports(2)
        flags = [f"--bind={HOST}", f"--port={port}", f"--http-port={http_port}", "--shards=1"]
        flags += [f"--data-dir={self.processes.directory / 'peer'}", "--profile=dev"]
        self.processes.start("peer", self.binary, "standalone", "--cluster-name=peer", *flags)
        wait_for(f"{HOST}:{http_port}", "/status.html")
        record = {"brokerServiceUrl": f"pulsar://{HOST}:{port}"}
        fetch(self.addresses[0], "/admin/v2/clusters/peer", "PUT", record)
        return f"{HOST}:{http_port}"

    def missing_bookies(self) -> list[str]:
        lists = (fetch(address, "/geminga/v1/bookies") for address in self.addresses)
        return [each.decode() for each in lists if each.count(b'"writable"') < 3]

    def load(self, namespace: str) -> None:
        """A light stream, beside a backlog that is read back from the bookies."""
        admin, (tenant, _) = self.addresses[0], namespace.split("/")
        for address, clusters in ((self.peer, ["peer"]), (admin, ["watched", "peer"])):
            fetch(address, f"/admin/v2/tenants/{tenant}", "PUT", {"allowedClusters": clusters})
            policies = {"replication_clusters": clusters}
            fetch(address, f"/admin/v2/namespaces/{namespace}", "PUT", policies)
        perf = [self.binary, "perf", "run", f"--url={self.url}", f"--topic={namespace}/orders"]
        for mode in ("backlog", "drain"):
            step = self.processes.start(f"{tenant}-{mode}", *perf, "--mode", mode, "--messages=20")
            with suppress(subprocess.TimeoutExpired):
                step.wait(PATIENCE_SECONDS)
            if step.returncode != 0:
                raise Failure(f"the {mode} of {namespace} failed")
        self.processes.start(tenant, *perf, "--type=shared", "--rate=30", "--duration=2m")


class Prometheus:
    """It runs on the example configuration, with other targets and a quicker pace."""

    def __init__(self, processes: Processes, targets: list[str]) -> None:
        directory = shutil.copytree(DEPLOY / "prometheus", processes.directory / "prometheus")
        config = directory / "prometheus.yml"
        text, lists = re.subn(r"targets: \[.*\]", f"targets: {targets}", config.read_text())
        if lists != 1 or text.count("targets:") != 1:
            raise Failure("the example configuration must have one list of targets, on one line")
        config.write_text(re.sub(r"(_interval|_timeout): \d+s", r"\1: 1s", text))
        self.address = f"{HOST}:{free_ports(1)[0]}"
        processes.start(
            "prometheus",
            "prometheus",
            f"--config.file={config}",
            f"--storage.tsdb.path={directory / 'data'}",
            f"--web.listen-address={self.address}",
        )
        wait_for(self.address, "/-/ready")

    def ask(self, route: str, **parameters: str) -> Any:
        query = urllib.parse.urlencode(parameters)
        return json.loads(fetch(self.address, f"/api/v1/{route}?{query}"))["data"]

    def series(self, expression: str) -> list[dict[str, str]]:
        """The labels of the results that are numbers."""
        results = self.ask("query", query=expression)["result"]
        return [result["metric"] for result in results if result["value"][1] != "NaN"]
