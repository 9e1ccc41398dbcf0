"""Measure what a proxy costs: the same loads through it, and straight to its cluster.

The exit status is 2 if a figure could not be taken. docs/proxy.md has the method.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace

from . import workload
from .figure import Figure, medians, show
from .generator import Generator
from .machine import HOST, MIB, Machine, claimed, exit_status, figures_parser, positive
from .process import Command, MeasurementError, cpu_seconds
from .server import answers
from .systems.geminga import cluster, node_flags
from .traffic import Pace, Traffic
from .workload import Workload

DISK_BYTES = 4_000_000_000
FLAT_OUT = ["1k-1p-batched", "1k-1p"]
PACED = "1k-1p"


@dataclass(frozen=True)
class Run:
    traffic: Traffic
    node_cpu_seconds: float
    proxy_cpu_seconds: float

    def latency_us(self, percentile: str) -> float:
        if self.traffic.publish is None:
            raise MeasurementError("the load reported no latency")
        return float(self.traffic.publish[f"{percentile}_us"])


def run(machine: Machine, shape: Workload, pace: Pace, *, is_proxied: bool) -> Run:
    with cluster(machine, machine.binary, shape, []) as server:
        [node], proxy = server.children, None
        if is_proxied:
            port, http_port = machine.free_port(), machine.free_port()
            command: Command = [
                *(machine.binary, "node", "--roles", "proxy", "--port", port),
                *("--metadata", server.metadata),
                *node_flags(machine, server.directory / "proxy", http_port),
            ]
            proxy = server.spawn(machine.server_cpus, command)
            server.wait_for(lambda: answers(http_port, "/status.html"))
            server = replace(server, address=f"pulsar://{HOST}:{port}", http_port=http_port)
        server.settle(0.2)

        def spent() -> tuple[float, float]:
            return cpu_seconds(node.pid), cpu_seconds(proxy.pid) if proxy else 0

        before = spent()
        traffic = Generator(machine, server).load("proxied", shape, pace)
        after = spent()
        return Run(traffic, after[0] - before[0], after[1] - before[1])


def figures(machine: Machine, arguments: argparse.Namespace) -> Iterator[Figure]:
    def both(shape: Workload, rate: int | None) -> list[Run]:
        pace = Pace(arguments.seconds, DISK_BYTES, rate)
        return [run(machine, shape, pace, is_proxied=each) for each in (True, False)]

    for shape in workload.select(FLAT_OUT):
        proxied, direct = both(shape, None)
        rates = proxied.traffic.rate, direct.traffic.rate
        yield Figure(f"{shape.name}: messages", "/s", *rates, "direct")
        mib = proxied.traffic.messages * shape.size / MIB
        costs = proxied.proxy_cpu_seconds * 1e6 / mib, proxied.node_cpu_seconds * 1e6 / mib
        yield Figure(f"{shape.name}: the proxy's CPU for a MiB", "µs", *costs, "the node's")
    [shape] = workload.select([PACED])
    proxied, direct = both(shape, arguments.rate)
    for at in ("p50", "p99"):
        latencies = proxied.latency_us(at), direct.latency_us(at)
        yield Figure(f"{arguments.rate:,} a second: publish {at}", "µs", *latencies, "direct")


def measure(arguments: argparse.Namespace) -> bool:
    with claimed(arguments, DISK_BYTES) as machine:
        taken = medians(lambda: figures(machine, arguments), arguments.rounds)
    return show(taken, arguments.json)


def main() -> int:
    parser = figures_parser(__doc__)
    add, whole, usual = parser.add_argument, positive(int), "default: %(default)s"
    add("--seconds", type=positive(float), default=4, metavar="N", help=f"of a run; {usual}")
    rate_help = f"messages a second, for the latencies; {usual}"
    add("--rate", type=whole, default=1000, metavar="N", help=rate_help)
    arguments = parser.parse_args()
    return exit_status(lambda: measure(arguments))
