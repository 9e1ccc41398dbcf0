"""What every benchmark is given: a binary, CPUs, ports and a scratch directory."""

import argparse
import math
import os
import re
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from . import disk, process
from .process import MeasurementError, say

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
HOST = "127.0.0.1"
MIB = 1 << 20
PORTS = 1000


@dataclass(frozen=True)
class Machine:
    binary: Path
    scratch: Path
    server_cpus: tuple[int, ...]
    load_cpus: tuple[int, ...]
    ports: Iterator[int]

    @property
    def cpus(self) -> tuple[int, ...]:
        return self.server_cpus + self.load_cpus

    def free_port(self, count: int = 1) -> int:
        """The first of `count` in a row that nobody uses, for TCP or UDP."""
        row: list[int] = []
        for port in islice(self.ports, PORTS):
            row = [*row, port] if row and row[-1] == port - 1 else [port]
            if not is_free(port):
                row = []
            elif len(row) == count:
                return row[0]
        raise MeasurementError("too few ports are free; try another --first-port")

    @contextmanager
    def directory(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as path:
            yield Path(path)
        disk.finish_work(self.scratch)


def is_free(port: int) -> bool:
    try:
        with socket.create_server((HOST, port)), socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.bind((HOST, port))
    except OSError:
        return False
    return True


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError("must be above zero")
        return kind(text)

    return number


def cpu_range(text: str) -> tuple[int, ...]:
    if not (match := re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", text)):
        raise argparse.ArgumentTypeError("expected a CPU number or a range such as 4-7")
    return tuple(range(int(match[1]), int(match[2] or match[1]) + 1))


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument_group("the machine").add_argument
    add("--binary", type=Path, default=TARGET / "release/geminga", help="default: %(default)s")
    add("--dir", type=Path, default=TARGET, help="on the disk to measure; default: %(default)s")
    cpus_help = "each a CPU or a range; default: the first two CPUs"
    add("--cpus", type=cpu_range, nargs=2, metavar=("SERVER", "LOAD"), help=cpus_help)
    ports_help = f"servers listen on the {PORTS} from here; default: %(default)s"
    add("--first-port", type=int, default=22000, metavar="PORT", help=ports_help)
    add("--verbose", action="store_true", help="print each command")
    return parser


def figures_parser(description: str | None) -> argparse.ArgumentParser:
    """For a benchmark that takes the medians of some figures, and shows them."""
    parser = parser_for(description)
    rounds_help = "how many make a median; default: 3"
    parser.add_argument("--rounds", type=positive(int), default=3, metavar="N", help=rounds_help)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    return parser


def require(*tools: str) -> None:
    for tool in tools:
        if shutil.which(tool) is None:
            raise MeasurementError(f"{tool} is not installed")


def executable(binary: Path) -> Path:
    if not binary.is_file() or not os.access(binary, os.X_OK):
        raise MeasurementError(f"{binary} is not a program; run `cargo build --release`")
    return binary.resolve()


@contextmanager
def claimed(arguments: argparse.Namespace, disk_bytes: float) -> Iterator[Machine]:
    """Check the arguments of `parser_for`, and move this process to the load's CPUs."""
    allowed = sorted(os.sched_getaffinity(0))
    server, load = arguments.cpus or (tuple(allowed[:1]), tuple(allowed[1:2]))
    if not (server and load and set(server).isdisjoint(load) and {*server, *load} <= {*allowed}):
        raise MeasurementError(f"the server and the load need different CPUs, among {allowed}")
    if not 1024 <= arguments.first_port <= 65536 - PORTS:
        raise MeasurementError(f"--first-port must be from 1024 to {65536 - PORTS}")
    binary = executable(arguments.binary)
    require("setpriv", "taskset")
    if arguments.dir == TARGET:
        TARGET.mkdir(exist_ok=True)
    if shutil.disk_usage(arguments.dir).free < disk_bytes:
        raise MeasurementError(f"{arguments.dir} needs {disk_bytes / 1e9:.1f} GB free")
    process.show_commands = arguments.verbose
    os.sched_setaffinity(0, load)
    ports = cycle(range(arguments.first_port, arguments.first_port + PORTS))
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.dir.resolve()) as scratch:
        yield Machine(binary, Path(scratch), server, load, ports)


def exit_status(benchmark: Callable[[], bool]) -> int:
    """0 if it met its targets, 1 if it missed one, and 2 if it could not measure."""
    # Unwinding is what stops the children and deletes the data.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        return 0 if benchmark() else 1
    except (MeasurementError, OSError, KeyboardInterrupt) as error:
        say(f"error: {str(error) or 'interrupted'}")
        return 2
