"""Measure replication over TCP, TLS and QUIC, on a long path that loses packets. It needs root.

The exit status is 1 if the relay that makes the path may have been the limit, and 2 if a figure
could not be taken.
"""

import argparse
import math
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .distance import Relay, Shape, Site, joined, plain_bytes_per_second, sites
from .figure import Figure, medians, show
from .generator import Generator
from .machine import Machine, claimed, exit_status, figures_parser, positive, require
from .process import json_from, say
from .server import Server
from .systems.geminga import certify, standalone

SCHEMES = {"tcp": "pulsar", "tls": "pulsar+ssl", "quic": "pulsar+quic"}
PERCENTILES = {"p50": "p50_us", "p90": "p90_us", "p99": "p99_us", "p99.9": "p99_9_us"}
TLS_PORT = 6651
MESSAGE_BYTES = 1024
WARM_UP_SECONDS = 4
# Of the path's bandwidth: what is published to fill it, and what the relay must be able to carry.
OVERLOAD = 1.1
RELAY_HEADROOM = 1.5


@dataclass(frozen=True)
class Bench:
    machine: Machine
    east: Site
    west: Site
    shape: Shape
    keys: Path
    arguments: argparse.Namespace


def port_of(server: Server) -> str:
    return server.address.rpartition(":")[2]


def record(bench: Bench, transport: str, site: Site, server: Server) -> dict[str, object]:
    """How the other cluster reaches this one."""
    urls: dict[str, object] = {"serviceUrl": f"http://{site.far_address}:{server.http_port}"}
    if transport == "tcp":
        return urls | {"brokerServiceUrl": f"pulsar://{site.far_address}:{port_of(server)}"}
    return urls | {
        "brokerServiceUrlTls": f"{SCHEMES[transport]}://{site.far_address}:{TLS_PORT}",
        "serviceUrlTls": f"https://{site.far_address}:8443",
        "brokerClientTlsEnabled": True,
        "brokerClientTrustCertsFilePath": str(bench.keys / "ca.pem"),
    }


@contextmanager
def clusters(bench: Bench, transport: str) -> Iterator[tuple[Server, Server]]:
    """With `public/default` replicated. This thread is left in the east."""
    tls = [f"cert_file={bench.keys}/node.pem", f"key_file={bench.keys}/node.key", "quic=true"]
    flags = ["--bind=0.0.0.0", *(f"--set=tls.{setting}" for setting in tls)]
    with ExitStack() as running:
        servers = {}
        for site in (bench.east, bench.west):
            site.enter()
            server = standalone(bench.machine, f"--cluster-name={site.name}", *flags)
            servers[site] = running.enter_context(server)
        names = [site.name for site in servers]
        for site, other in ((bench.west, bench.east), (bench.east, bench.west)):
            site.enter()
            admin = servers[site].admin
            admin("PUT", f"clusters/{other.name}", record(bench, transport, other, servers[other]))
            admin("POST", "tenants/public", {"allowedClusters": names})
            admin("POST", "namespaces/public/default/replication", names)
        yield servers[bench.east], servers[bench.west]


def load(bench: Bench, relay: Relay, transport: str, rate: int) -> tuple[Any, float]:
    """Publishes in the east and consumes in the west. Also gives both servers' CPU time."""
    with clusters(bench, transport) as (east, west):
        flags: list[str | int] = ["--topics", bench.arguments.topics, "--size", MESSAGE_BYTES]
        flags += ["--consumer-url", f"pulsar://{bench.west.near_address}:{port_of(west)}"]
        flags += ["--rate", rate, "--warm-up", f"{WARM_UP_SECONDS}s"]
        flags += ["--duration", f"{bench.arguments.seconds}s"]
        relay.report()
        began = east.cpu_seconds() + west.cpu_seconds()
        # Without --cpus it sleeps between sends, which leaves time for the relay.
        command = Generator(bench.machine, east).command(flags, politely=False)
        report = json_from(bench.machine.load_cpus, command)
        busy = east.cpu_seconds() + west.cpu_seconds() - began
        did = relay.report()
    say(
        f"{transport} at {rate:,}/s: of {did['packets']:,} packets the path lost"
        f" {did['lost'] / did['packets']:.2%} and its queue {did['overflowed'] / did['packets']:.2%};"
        f" the relay took {did['cpu']:.0%} of a CPU, and was under {did['late_p99_ms']} ms late at p99"
    )
    return report, busy


def figures(bench: Bench) -> Iterator[Figure]:
    machine, east, west, shape = bench.machine, bench.east, bench.west, bench.shape
    seconds, path_kb = bench.arguments.seconds, shape.bytes_per_second / 1e3
    with joined(machine, east, west, replace(shape, loss=0, bytes_per_second=math.inf)):
        carried = plain_bytes_per_second(east, west) / 1e3
    what = "The relay, with no loss or limit"
    yield Figure(what, "kB/s", carried, path_kb, "path", at_least=RELAY_HEADROOM)

    first: dict[str, tuple[str, float]] = {}

    def beside_first(transport: str, what: str, unit: str, value: float) -> Figure:
        name, reference = first.setdefault(what, (transport.upper(), value))
        return Figure(f"{transport.upper()}: {what}", unit, value, reference, name)

    filling = round(OVERLOAD * shape.bytes_per_second / MESSAGE_BYTES)
    with joined(machine, east, west, shape) as relay:
        for transport in bench.arguments.only:
            report, busy = load(bench, relay, transport, filling)
            # Only while there is publishing: afterwards the topics run dry one by one.
            arrived = statistics.mean(it["messages"] for it in report["consume_timeline"][:seconds])
            name = f"{transport.upper()}: payload on a full path"
            yield Figure(name, "kB/s", arrived * MESSAGE_BYTES / 1e3, path_kb, "path")
            cost = busy * 1e6 / (filling * (WARM_UP_SECONDS + seconds))
            yield beside_first(transport, "both servers' CPU for a message", "µs", cost)

            latency = load(bench, relay, transport, bench.arguments.rate)[0]["consume"]["latency"]
            for label, key in PERCENTILES.items():
                yield beside_first(transport, f"{label} to the consumer", "ms", latency[key] / 1e3)


def measure(arguments: argparse.Namespace) -> bool:
    require("ip", "nice")
    shape = Shape(arguments.round_trip_ms / 1e3, arguments.loss / 100, arguments.mbits * 1e6 / 8)
    stored = 2 * OVERLOAD * shape.bytes_per_second * (WARM_UP_SECONDS + arguments.seconds)
    with claimed(arguments, stored + 1e9) as machine, machine.directory() as keys:
        east, west = sites()
        certify(machine, keys, [east.far_address, west.far_address])
        bench = Bench(machine, east, west, shape, keys, arguments)
        taken = medians(lambda: figures(bench), arguments.rounds)
    return show(taken, arguments.json)


def percentage(text: str) -> float:
    if not 0 <= float(text) < 100:
        raise argparse.ArgumentTypeError("must be from 0 to under 100")
    return float(text)


def main() -> int:
    parser = figures_parser(__doc__)
    add, whole, usual = parser.add_argument, positive(int), "default: %(default)s"
    add("--only", nargs="+", choices=SCHEMES, default=list(SCHEMES), help="the links to measure")
    add("--round-trip-ms", type=positive(float), default=50, metavar="MS", help=usual)
    add("--loss", type=percentage, default=1, metavar="PERCENT", help=f"each way; {usual}")
    add("--mbits", type=positive(float), default=200, help=f"the path's bandwidth; {usual}")
    add("--topics", type=whole, default=100, metavar="N", help=usual)
    rate_help = f"1 KiB messages a second over all topics, for the latencies; {usual}"
    add("--rate", type=whole, default=2000, metavar="N", help=rate_help)
    add("--seconds", type=whole, default=15, help=f"of each measurement; {usual}")
    arguments = parser.parse_args()
    return exit_status(lambda: measure(arguments))
