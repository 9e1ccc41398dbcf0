"""Processes that compete for keys in the metadata store, and the check of what they were told."""

import json
import os
import time
from collections import Counter

from cluster import Cluster, Fleet, Options, Server
from network import Host
from support import Failure, run, say

# Of each process. One client only reads, and the others read and commit in each round.
CLIENTS = 3
ROUNDS_A_SECOND = 10
# However it was cut off, each process must have had a commit answered in this share of the seconds.
SERVED_SHARE_MIN = 0.25
# A history must have each of these at least once in so many seconds.
KINDS = ["read", "applied", "rejected", "deletion", "two keys"]
SECONDS_PER_KIND_MAX = 20


def kinds_of(operation: dict) -> list[str]:
    if operation["kind"] == "read":
        return ["read"]
    kinds = [operation["outcome"]]
    if kinds == ["applied"]:
        kinds += ["deletion"] * any(write["value"] is None for write in operation["writes"])
        kinds += ["two keys"] * (len(operation["writes"]) == 2)
    return kinds


class Contenders(Fleet):
    """One `geminga perf metadata` on the host of each member, so on every side of a partition."""

    def __init__(self, cluster: Cluster, options: Options) -> None:
        self._cluster = cluster
        self._directory = options.directory
        self._began = self._ended = 0.0
        self.servers = []
        for host in (member.host for member in cluster.having("coord")):
            name = f"contender-{host.name}"
            flags = [f"--clients={CLIENTS}", f"--rate={ROUNDS_A_SECOND}", "--duration=30days"]
            command = self._command(host, name, *flags)
            # Ready once it has reached the store.
            probe = lambda _, name=name: os.path.exists(self._history(name))
            server = Server(host, [], command, self._directory / f"{name}.log", probe)
            server.name = name
            self.servers.append(server)

    def _history(self, name: str) -> str:
        return str(self._directory / f"{name}.history")

    def _command(self, host: Host, name: str, *flags: str) -> list[str]:
        return [
            *(os.environ["SERVER_BINARY"], "perf", "metadata", "--shared", *flags),
            f"--history={self._history(name)}",
            *self._cluster.store_flags(host),
        ]

    def start(self) -> None:
        self._cluster.await_leader()
        self._start_all()
        self._began = time.monotonic()

    def stop(self) -> None:
        self._ended = time.monotonic()
        for server in self.servers:
            server.stop()

    def verify(self) -> None:
        """Call it after the cluster's last restart. A further run begins by reading every key."""
        self._cluster.await_leader()
        host = self.servers[0].host
        run(*host.command(*self._command(host, "last", "--duration=100ms")))
        histories = [self._history(it) for it in (*(each.name for each in self.servers), "last")]
        say(run(os.environ["CHECKER_BINARY"], f"-pictures={self._directory}", *histories).strip())

        seconds, total, shares = self._ended - self._began, Counter[str](), []
        for server in self.servers:
            served = set()
            with open(self._history(server.name)) as lines:
                for operation in map(json.loads, lines):
                    total.update(kinds_of(operation))
                    if operation.get("outcome") in ("applied", "rejected"):
                        served.add(operation["ended_ns"] // 10**9)
            shares.append(min(1, len(served) / seconds))
        say(f"each contender had commits answered in at least {min(shares):.0%} of the seconds")
        if min(shares) < SERVED_SHARE_MIN:
            raise Failure("that is too little for the keys' history to mean much")
        say("of the keys: " + ", ".join(f"{total[kind]} {kind}" for kind in (*KINDS, "unknown")))
        if rare := [kind for kind in KINDS if total[kind] * SECONDS_PER_KIND_MAX < seconds]:
            raise Failure(f"the keys' history has too little of: {', '.join(rare)}")
