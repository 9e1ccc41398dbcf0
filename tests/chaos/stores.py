"""The metadata stores: how three members are started, and what they say of themselves."""

import os
import socket
from pathlib import Path
from typing import Any

from network import Host
from support import fetch, fetch_json


class Store:
    scheme: str
    port: int

    def __init__(self, members: list[Host]) -> None:
        self._members = members

    def url(self) -> str:
        return f"{self.scheme}://" + ",".join(f"{it.address}:{self.port}" for it in self._members)


class Coord(Store):
    """Its members are nodes."""

    scheme, port = "coord", 3181

    def status(self, asked: Host) -> dict[str, Any]:
        """What `geminga admin coord status` shows, or nothing."""
        return fetch_json(asked.address, 8080, "/geminga/v1/coord", 5) or {}

    def is_leader(self, host: Host) -> bool:
        return self.status(host).get("leaderAddress") == f"{host.address}:{self.port}"

    def is_whole(self) -> bool:
        status = self.status(self._members[0])
        return status.get("healthy", False) and len(status["members"]) == len(self._members)


class Foreign(Store):
    def is_ready(self, host: Host) -> bool:
        raise NotImplementedError

    def is_whole(self) -> bool:
        return all(map(self.is_ready, self._members))


class Etcd(Foreign):
    scheme, port = "etcd", 2379

    def command(self, host: Host, data: Path) -> list[str]:
        members = ",".join(f"{it.name}=http://{it.address}:2380" for it in self._members)
        return [
            os.environ["ETCD_BINARY"],
            f"--name={host.name}",
            f"--data-dir={data}",
            f"--listen-client-urls=http://{host.address}:{self.port}",
            f"--advertise-client-urls=http://{host.address}:{self.port}",
            f"--listen-peer-urls=http://{host.address}:2380",
            f"--initial-advertise-peer-urls=http://{host.address}:2380",
            f"--initial-cluster={members}",
            # Soon enough that a node which was cut off finds its watches compacted.
            "--auto-compaction-retention=10s",
            "--log-level=warn",
        ]

    def is_ready(self, host: Host) -> bool:
        return fetch(host.address, self.port, "/health") is not None

    def is_leader(self, host: Host) -> bool:
        return b"\netcd_server_is_leader 1\n" in (fetch(host.address, self.port, "/metrics") or b"")


class ZooKeeper(Foreign):
    scheme, port = "zk", 2181

    def command(self, host: Host, data: Path) -> list[str]:
        """Also writes the member's files."""
        data.mkdir(parents=True)
        (data / "myid").write_text(f"{self._members.index(host) + 1}\n")
        settings = {
            # With the usual 2 s, no fault would last long enough to depose a leader.
            "tickTime": 500,
            "syncLimit": 5,
            "initLimit": 20,
            "dataDir": data,
            "clientPortAddress": host.address,
            "clientPort": self.port,
            "4lw.commands.whitelist": "srvr",
        }
        for number, member in enumerate(self._members, start=1):
            settings[f"server.{number}"] = f"{member.address}:2888:3888"
        (data / "zoo.cfg").write_text("".join(f"{key}={it}\n" for key, it in settings.items()))
        return [os.environ["ZOOKEEPER_BINARY"], str(data / "zoo.cfg")]

    def _describe(self, host: Host) -> bytes:
        try:
            with socket.create_connection((host.address, self.port), timeout=2) as connection:
                connection.sendall(b"srvr")
                with connection.makefile("rb") as answer:
                    return answer.read()
        except OSError:
            return b""

    def is_ready(self, host: Host) -> bool:
        return b"\nMode: " in self._describe(host)

    def is_leader(self, host: Host) -> bool:
        return b"\nMode: leader" in self._describe(host)


STORES = {"coord": Coord, "etcd": Etcd, "zookeeper": ZooKeeper}
