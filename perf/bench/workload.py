"""Workload files: what is sent, to how many partitions, and who consumes it."""

import difflib
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .machine import MIB, ROOT
from .process import MeasurementError

BUILT_IN = ROOT / "perf/workloads"
IN_FLIGHT_BYTES = 16 * MIB
MESSAGE_BYTES_MAX = 4 * MIB
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    size: int
    layer: str = "broker"
    batch_bytes: int | None = None
    partitions: int = 1
    producers: int = 1
    connections: int = 1
    in_flight: int | None = None
    keys: int | None = None
    subscriptions: int = 1
    subscription_type: str = "exclusive"
    consumers: int = 1
    backlog: int | None = None
    rate: int | None = None
    quorum: str = "1/1/1"
    transport: str = "tcp"
    half_rate: bool = False
    java_client: bool = False
    quick: bool = False
    quick_reference: str | None = None
    quick_share: float | None = None

    @property
    def quorum_sizes(self) -> tuple[int, int, int]:
        ensemble, write, ack = map(int, self.quorum.split("/"))
        return ensemble, write, ack

    @property
    def bookies(self) -> int:
        return self.quorum_sizes[0]

    @property
    def batch_messages(self) -> int:
        return (self.batch_bytes or self.size) // self.size

    @property
    def window(self) -> int:
        """The sends that one producer may have unconfirmed, as `geminga perf run` chooses it."""
        send_bytes = max(self.batch_messages * self.size, 1024)
        share = IN_FLIGHT_BYTES // (self.partitions * self.producers) // send_bytes
        return self.in_flight or max(share, 2)


def expect(what: str, holds: Callable[[Any], object]) -> Callable[[object], object]:
    def read(value: object) -> object:
        if not holds(value):
            raise ValueError(what)
        return value

    return read


def one_of(*choices: str) -> Callable[[object], object]:
    return expect(" or ".join(f'"{choice}"' for choice in choices), lambda value: value in choices)


def size(value: object) -> int:
    match = re.fullmatch(r"([1-9][0-9]*) ?(B|KiB|MiB|GiB)?", str(value))
    if not match:
        raise ValueError('a size such as 100, "100B" or "64KiB"')
    return int(match[1]) * UNITS[match[2] or "B"]


def is_quorum(value: object) -> bool:
    match = re.fullmatch(r"([1-9])/([1-9])/([1-9])", str(value))
    return match is not None and match[1] >= match[2] >= match[3]


text = expect("text", lambda value: isinstance(value, str))
flag = expect("true or false", lambda value: isinstance(value, bool))
count = expect("a whole number above zero", lambda value: type(value) is int and value > 0)

READERS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(["description", "quick_reference"], text),
    **dict.fromkeys(["size", "batch_bytes", "backlog"], size),
    **dict.fromkeys(["partitions", "producers", "connections", "in_flight", "keys"], count),
    **dict.fromkeys(["subscriptions", "consumers", "rate"], count),
    **dict.fromkeys(["half_rate", "java_client", "quick"], flag),
    "layer": one_of("broker", "ledger"),
    "subscription_type": one_of("exclusive", "failover", "shared", "key-shared"),
    "transport": one_of("tcp", "quic"),
    "quorum": expect('E/Qw/Qa such as "3/3/2", none above the one before', is_quorum),
    "quick_share": expect("above 0", lambda value: type(value) in (int, float) and value > 0),
}

# A key that would have no effect is refused, like an unknown one.
COMMON = {"description", "size", "partitions", "quorum", "quick", "quick_reference", "quick_share"}
FOR_LEDGERS = COMMON | {"layer", "in_flight"}
FOR_BROKERS = COMMON | {"layer", "batch_bytes", "transport"}
FOR_BACKLOGS = FOR_BROKERS | {"backlog", "rate"}
FOR_JAVA = FOR_BROKERS | {"java_client", "half_rate", "subscriptions"}


def parse(name: str, source: str) -> Workload:
    values: dict[str, Any] = {}
    for key, value in tomllib.loads(source).items():
        if key not in READERS:
            near = difflib.get_close_matches(key, READERS, 1)
            raise ValueError(
                f"unknown key {key!r}" + (f"; did you mean {near[0]}?" if near else "")
            )
        try:
            values[key] = READERS[key](value)
        except ValueError as expected:
            raise ValueError(f"{key} must be {expected}, not {value!r}") from None
    for key in ("description", "size"):
        if key not in values:
            raise ValueError(f"{key} is missing")
    workload = Workload(name, **values)
    for applies, allowed, kind in [
        (workload.layer == "ledger", FOR_LEDGERS, 'layer = "ledger"'),
        (workload.backlog is not None, FOR_BACKLOGS, "backlog"),
        (workload.java_client, FOR_JAVA, "java_client"),
    ]:
        if applies and (others := values.keys() - allowed):
            raise ValueError(f"{min(others)} does not go with {kind}")
    check(workload)
    return workload


def check(w: Workload) -> None:
    for holds, rule in [
        # The name also names files and topics.
        (re.fullmatch(r"[A-Za-z0-9_-]{1,60}", w.name), "its name may have letters, digits, - and _"),
        (16 <= w.size <= MESSAGE_BYTES_MAX, "size must be from 16B to 4MiB"),
        (w.size <= (w.batch_bytes or w.size) <= MESSAGE_BYTES_MAX, "batch_bytes must be from size to 4MiB"),
        (w.consumers == 1 or w.subscription_type != "exclusive", "consumers needs another subscription_type"),
        ((w.backlog is None) == (w.rate is None), "backlog and rate go together"),
        ((w.backlog or w.size) >= w.size, "backlog must be at least size"),
        (w.transport == "tcp" or w.bookies > 1, "transport needs a quorum of several bookies"),
        ((w.quick_reference is None) == (w.quick_share is None), "quick_reference and quick_share go together"),
        (w.quick or w.quick_reference is None, "quick_reference needs quick = true"),
    ]:  # fmt: skip
        if not holds:
            raise ValueError(rule)


def read(file: Path) -> Workload:
    try:
        return parse(file.stem, file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise MeasurementError(f"{file}: it must be saved as UTF-8") from None
    except ValueError as error:
        raise MeasurementError(f"{file}: {error}") from None


def select(names: Sequence[str]) -> list[Workload]:
    """Each name is a built-in workload or a file. None means all that are built in."""
    built_in = {file.stem: file for file in sorted(BUILT_IN.glob("*.toml"))}
    workloads: dict[str, Workload] = {}
    for name in names or built_in:
        file = built_in.get(name, Path(name))
        if not file.is_file():
            raise MeasurementError(f"{name!r} is neither a file nor one of {', '.join(built_in)}")
        if file.stem in workloads:
            raise MeasurementError(f"two workloads are named {file.stem}")
        workloads[file.stem] = read(file)
    return list(workloads.values())
