"""A running server of any kind: its processes, its files and its HTTP port."""

import http.client
import json
import os
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from .machine import HOST, MIB, Machine
from .process import (
    Child,
    Command,
    MeasurementError,
    counter,
    cpu_seconds,
    last_lines,
    started,
    wait_until,
)

START_SECONDS_MAX = 120
SETTLE_SECONDS_MAX = 60
REQUEST_SECONDS_MAX = 120


@dataclass
class Server:
    directory: Path
    cleanup: ExitStack
    children: list[Child] = field(default_factory=list)
    # Where clients connect, and where the admin routes are.
    address: str = ""
    http_port: int = 0
    # Of a Geminga cluster.
    metadata: str = ""

    def spawn(self, cpus: Collection[int], command: Command) -> Child:
        with (self.directory / "log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            child = self.cleanup.enter_context(
                started(cpus, command, cwd=self.directory, **streams)
            )
        self.children.append(child)
        return child

    def log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    def check_alive(self) -> None:
        if any(child.poll() is not None for child in self.children):
            raise MeasurementError(f"the server has ended:\n{last_lines(self.log())}")

    def wait_for(
        self,
        condition: Callable[[], bool],
        failure: str = "the server was not ready",
        interval: float = 0.1,
        seconds_max: float = START_SECONDS_MAX,
    ) -> None:
        def alive_and_so() -> bool:
            self.check_alive()
            return condition()

        wait_until(alive_and_so, failure, seconds_max, interval)

    def listens_on(self, port: int) -> bool:
        """Found without a bind, which could take the port from under the server."""
        address, listening = f"0100007F:{port:04X}", "0A"
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        return any(row[1] == address and row[3] == listening for row in rows)

    def admin(self, method: str, path: str, body: object = None) -> bytes:
        return request(self.http_port, method, f"/admin/v2/{path}", body)

    def total(self, file: str, name: str) -> int:
        return sum(counter(child.pid, file, name) for child in self.children)

    def cpu_seconds(self) -> float:
        return sum(cpu_seconds(child.pid) for child in self.children)

    def resident_mib(self) -> float:
        return self.total("status", "VmRSS") / 1024

    def peak_mib(self) -> float:
        return self.total("status", "VmHWM") / 1024

    def files(self) -> Iterator[Path]:
        return (Path(at, name) for at, _, names in os.walk(self.directory) for name in names)

    def file_bytes(self) -> dict[Path, int]:
        sizes = {}
        for file in self.files():
            with suppress(FileNotFoundError):
                sizes[file] = file.stat().st_blocks * 512
        return sizes

    def stored_bytes(self) -> int:
        return sum(self.file_bytes().values())

    def evict_from_page_cache(self) -> None:
        os.sync()
        for file in self.files():
            with suppress(FileNotFoundError), file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def settle(self, quiet_seconds: float) -> None:
        """Wait until background work has paused for this long."""

        def is_quiet() -> bool:
            self.check_alive()
            written, busy = self.total("io", "write_bytes"), self.cpu_seconds()
            time.sleep(quiet_seconds)
            is_writing = self.total("io", "write_bytes") - written >= MIB
            return not is_writing and self.cpu_seconds() - busy < quiet_seconds / 5

        wait_until(is_quiet, "the idle server was still busy", SETTLE_SECONDS_MAX, 0)


@contextmanager
def empty_server(machine: Machine) -> Iterator[Server]:
    """One with no process yet. Those that it is given end before its files are deleted."""
    with machine.directory() as directory, ExitStack() as cleanup:
        yield Server(directory, cleanup)


def request(port: int, method: str, path: str, body: object = None) -> bytes:
    connection = http.client.HTTPConnection(HOST, port, timeout=REQUEST_SECONDS_MAX)
    try:
        text = None if body is None else json.dumps(body)
        connection.request(method, path, text, {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise MeasurementError(f"{method} {path} failed: {error}") from error
    finally:
        connection.close()
    if response.status >= 300:
        raise MeasurementError(f"{method} {path} got {response.status}: {answer[:300]!r}")
    return answer


def answers(port: int, path: str) -> bool:
    try:
        request(port, "GET", path)
    except MeasurementError:
        return False
    return True
