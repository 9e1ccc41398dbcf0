"""The servers of a run: some nodes and their metadata store, each on a host of its own."""

import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from certificates import Authority
from network import Host, Network
from stores import STORES
from support import Failure, fetch, fetch_json, say, wait_until


@dataclass(frozen=True)
class Options:
    seed: int
    seconds: float
    rate: int
    transport: str
    store: str
    settings: dict[str, str]
    directory: Path


def serves_its_roles(host: Host) -> bool:
    return fetch(host.address, 8080, "/status.html") is not None


class Server:
    """The role `coord` stands for a member of the metadata store, whichever that is."""

    def __init__(
        self,
        host: Host,
        roles: list[str],
        command: list[str],
        log: Path,
        probe: Callable[[Host], bool] = serves_its_roles,
    ) -> None:
        self.host = host
        self.name = host.name
        self.roles = roles
        self._command = command
        self.log = log
        self._probe = probe
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Call it from the main thread: the server is killed when its starting thread ends."""
        assert self._process is None
        inherited = {key: value for key, value in os.environ.items() if key == "PATH"}
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self.host.command("setpriv", "--pdeathsig", "KILL", *self._command),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=inherited | {"RUST_BACKTRACE": "1"},
                start_new_session=True,
            )

    def check(self) -> None:
        """No fault of a run entitles a server to exit."""
        if self._process and (status := self._process.poll()) is not None:
            last_words = "\n".join(self.log.read_text(errors="replace").splitlines()[-10:])
            raise Failure(f"{self.name} exited with status {status}:\n{last_words}")

    def send(self, number: signal.Signals) -> None:
        assert self._process
        self.check()
        self._process.send_signal(number)

    def kill(self) -> None:
        self.check()
        self.discard()

    def stop(self) -> None:
        """Stops it gracefully."""
        self.send(signal.SIGTERM)
        process = self._process
        assert process
        wait_until(lambda: process.poll() is not None, f"{self.name} to stop")
        if process.returncode != 0:
            self.check()
        self._process = None

    def discard(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def is_running(self) -> bool:
        return self._process is not None

    def is_ready(self) -> bool:
        self.check()
        return self._probe(self.host)

    def memory_bytes(self) -> int:
        """What is resident, apart from the program's own file."""
        assert self._process
        self.check()
        lines = Path(f"/proc/{self._process.pid}/status").read_text().splitlines()
        counted = [line for line in lines if line.startswith(("RssAnon:", "RssShmem:"))]
        return sum(int(line.split()[1]) << 10 for line in counted)


class Fleet:
    """The `with` block ends every server."""

    servers: list[Server]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for server in self.servers:
            server.discard()

    def start(self) -> None:
        self._start_all()
        say("every server is ready")

    def _start_all(self) -> None:
        """Starts all the servers that are not running, at once, and waits until all are ready."""
        for server in self.servers:
            if not server.is_running():
                server.start()
        for server in self.servers:
            wait_until(server.is_ready, f"{server.name} to be ready")

    def kill(self) -> None:
        say("kill -9 of every server")
        running = [server for server in self.servers if server.is_running()]
        # All at once, or the last would have time to answer for the first.
        for server in running:
            server.send(signal.SIGKILL)
        for server in running:
            server.discard()

    def check(self) -> None:
        for server in self.servers:
            server.check()

    def watch(self, seconds: float) -> None:
        """Lets time pass."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))
            self.check()


def all_in_one(options: Options) -> dict[str, str]:
    """Three nodes with every role that the store leaves to them."""
    roles = "broker,bookie,coord" if options.store == "coord" else "broker,bookie"
    return {f"node{number}": roles for number in (1, 2, 3)}


class Cluster(Fleet):
    """`nodes` gives each node's roles by its name. If none is `coord`, the store gets three hosts."""

    def __init__(self, options: Options, nodes: dict[str, str], settings: dict[str, str]) -> None:
        members = [name for name, roles in nodes.items() if "coord" in roles]
        if not members:
            members = [f"{options.store}{number}" for number in (1, 2, 3)]
            nodes = dict.fromkeys(members, "coord") | nodes
        self.network = Network(nodes)
        self.store = STORES[options.store]([self.network.hosts[name] for name in members])
        self.settings = {"cluster.quorum": "3/3/2", "shards": "2"} | settings | options.settings
        self.data = options.directory / "data"
        self.servers: list[Server] = []
        authority = Authority(self.data / "tls") if options.transport != "tcp" else None
        self._peer_settings = {
            name: {"peer.transport": options.transport}
            | (authority.issue(host) if authority else {})
            for name, host in self.network.hosts.items()
        }
        for name, host in self.network.hosts.items():
            roles, log = nodes[name].split(","), options.directory / f"{name}.log"
            if "coord" in roles and options.store != "coord":
                command = self.store.command(host, self.data / name)
                self.servers.append(Server(host, roles, command, log, self.store.is_ready))
            else:
                self.servers.append(Server(host, roles, self._node_command(host, nodes[name]), log))

    def _node_command(self, host: Host, roles: str) -> list[str]:
        settings = self.settings | {"roles": roles} | self._peer_settings[host.name]
        return [
            os.environ["SERVER_BINARY"],
            "node",
            f"--metadata={self.store.url()}",
            f"--data-dir={self.data / host.name}",
            f"--bind={host.address}",
            *(f"--set={key}={value}" for key, value in settings.items()),
        ]

    def store_flags(self, host: Host) -> list[str]:
        """How `geminga perf` reaches the store from `host`."""
        flags, peer = [f"--metadata={self.store.url()}"], self._peer_settings[host.name]
        if peer["peer.transport"] != "tcp":
            flags += [f"--{key[5:].replace('_', '-')}={value}" for key, value in peer.items()]
        return flags

    def having(self, role: str) -> list[Server]:
        return [server for server in self.servers if role in server.roles]

    def service_url(self) -> str:
        return "pulsar://" + ",".join(f"{each.host.address}:6650" for each in self.having("broker"))

    def _at(self, address: str | None) -> Server | None:
        return next((each for each in self.servers if each.host.address == address), None)

    def owner(self, topic: str, asked: Server, seconds: float = 10) -> Server | None:
        path = f"/lookup/v2/topic/persistent/public/default/{topic}"
        answer = fetch_json(asked.host.address, 8080, path, seconds)
        return self._at(urlsplit(answer["brokerUrl"]).hostname) if answer else None

    def leader(self, among: list[Server] | None = None) -> Server | None:
        """The member that says that it leads the store, if just one of those asked does."""
        asked = self.having("coord") if among is None else among
        leaders = [each for each in asked if self.store.is_leader(each.host)]
        return leaders[0] if len(leaders) == 1 else None

    def await_leader(self) -> Server:
        """Every member must be running."""
        self._await(self.store.is_whole, "every member of the store to take part")
        return self._await(self.leader, "the store to have a leader")

    def bookies(self) -> dict[str, Any] | None:
        return fetch_json(self.having("broker")[0].host.address, 8080, "/geminga/v1/bookies", 10)

    def await_whole(self, under_load: bool = True) -> None:
        """Waits until the next disk may be lost, for as long as repair makes headway.

        A wiped bookie leaves the list once others have its ledgers, and each entry then has an ack
        quorum of copies again. Under load no more can be asked: a ledger that has just closed often
        lacks its slowest copy. Without load, no copy may be lacking.
        """
        writable, fewest, is_whole = ["writable"] * len(self.having("bookie")), math.inf, False

        def headway() -> bool:
            nonlocal fewest, is_whole
            is_up = all(server.is_ready() for server in self.servers) and self.store.is_whole()
            if not (listed := is_up and self.bookies()):
                return False
            states, short = (
                [it["state"] for it in listed["bookies"]],
                listed["underReplicatedLedgers"],
            )
            is_whole = states == writable and (under_load or short == 0)
            before, fewest = fewest, min(fewest, short)
            return is_whole or fewest < before

        while not is_whole:
            try:
                self._await(headway, "every member and bookie to be in place")
            except Failure as failure:
                raise Failure(f"{failure}; the bookies are {self.bookies()}") from None

    def wipe(self, server: Server) -> None:
        """Kills a node, and destroys all that it has stored."""
        server.kill()
        shutil.rmtree(self.data / server.name)

    def _await(self, condition: Callable[[], Any], what: str) -> Any:
        """Asks seldom, since each question has a node ask every member, or read every ledger."""
        return wait_until(lambda: self.check() or condition(), what, pause=0.5)
