"""Measure what scraping /metrics costs a producer, on a server with very many topics in memory.

The exit status is 1 if a target is missed, and 2 if something could not be measured.
"""

import argparse
import http.client
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from .figure import Figure, medians, show
from .generator import Generator
from .machine import HOST, MIB, Machine, claimed, exit_status, figures_parser, positive, require
from .process import MeasurementError, run, say
from .server import REQUEST_SECONDS_MAX, Server, request
from .systems.geminga import standalone

SLOWDOWN_MAX = 2
# Prometheus's default time-out.
SCRAPE_MS_MAX = 10_000
STATUS_MS_MAX = 100
STATUS_GAP_SECONDS = 0.1
MEMORY_BYTES_PER_TOPIC_MAX = 2048
# A server unloads idle topics beyond 40 for each MiB.
TOPICS_PER_MIB = 30
DISK_BYTES = 3e9


@dataclass(frozen=True)
class Phase:
    p99_us: float
    p99_9_us: float
    stalls: float
    slowest_status_ms: float


def shard_total(server: Server, name: str) -> float:
    """The shards' series come early in the answer, so the rest is left unread."""
    values = []
    connection = http.client.HTTPConnection(HOST, server.http_port, timeout=REQUEST_SECONDS_MAX)
    with closing(connection):
        connection.request("GET", "/metrics")
        for line in connection.getresponse():
            if line.startswith(name.encode() + b"{"):
                values.append(float(line.split()[-1]))
            elif values:
                return sum(values)
    raise MeasurementError(f"the server does not report {name}")


def scrape(machine: Machine, server: Server) -> tuple[float, int]:
    """Its seconds and bytes. The reader yields its CPU at once to the producer."""
    url = f"http://{HOST}:{server.http_port}/metrics"
    flags = ["--silent", "--show-error", "--fail", "--noproxy", "*", "--output", "/dev/null"]
    flags += ["--write-out", "%{time_total} %{size_download}"]
    seconds, size = run(machine.load_cpus, ["chrt", "--idle", "0", "curl", *flags, url]).split()
    return float(seconds), int(size)


def phase(machine: Machine, server: Server, rate: int, meanwhile: Callable[[], None]) -> Phase:
    stalls, slowest = -shard_total(server, "geminga_shard_stalls_total"), 0.0
    with (
        Generator(machine, server).cued("--mode", "publish", "--rate", rate) as load,
        ThreadPoolExecutor() as threads,
    ):
        load.begin()
        work = threads.submit(meanwhile)
        while not work.done():
            began = time.monotonic()
            request(server.http_port, "GET", "/status.html")
            slowest = max(slowest, time.monotonic() - began)
            time.sleep(STATUS_GAP_SECONDS)
        work.result()
        latency = load.end()["publish"]["latency"]
    stalls += shard_total(server, "geminga_shard_stalls_total")
    return Phase(latency["p99_us"], latency["p99_9_us"], stalls, slowest * 1e3)


def one_round(
    machine: Machine, server: Server, rate: int, seconds: float, whole_bytes: int
) -> Iterator[Figure]:
    scrapes: list[tuple[float, int]] = []

    def keep_scraping() -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            scrapes.append(scrape(machine, server))

    quiet = phase(machine, server, rate, lambda: time.sleep(seconds))
    scraped = phase(machine, server, rate, keep_scraping)
    longest, size = max(scrapes)
    if min(size for _, size in scrapes) < 0.95 * whole_bytes:
        raise MeasurementError("a scrape left topics out")
    say(f"Quiet: {quiet}\nDuring {len(scrapes)} scrapes of {size / 1e6:,.2f} MB: {scraped}")
    yield Figure("Publish p99", "µs", scraped.p99_us, quiet.p99_us, "quiet", at_most=SLOWDOWN_MAX)
    # The machine itself causes one now and then.
    yield Figure("Shard stalls", "", scraped.stalls, quiet.stalls + 1, "quiet + 1", at_most=1)
    for name, ms, limit in [
        ("Slowest scrape", longest * 1e3, SCRAPE_MS_MAX),
        ("Slowest /status.html", scraped.slowest_status_ms, STATUS_MS_MAX),
    ]:
        yield Figure(name, "ms", ms, limit, "limit", at_most=1)


def measure(arguments: argparse.Namespace) -> bool:
    require("curl", "chrt")
    topics = arguments.topics
    flags = [f"--memory={1024 + topics // TOPICS_PER_MIB}MiB"]
    flags += ["--set=broker.idle_topic_seconds=86400", f"--set=metrics.level={arguments.level}"]
    with claimed(arguments, DISK_BYTES) as machine, standalone(machine, *flags) as server:
        fleet = ["perf", "fleet", "create", "--url", server.address, "--topics", topics]
        run(machine.load_cpus, [machine.binary, *fleet])
        before = server.peak_mib()
        _, whole_bytes = scrape(machine, server)
        growth, limit = server.peak_mib() - before, 16 + topics * MEMORY_BYTES_PER_TOPIC_MAX / MIB
        take = partial(one_round, machine, server, arguments.rate, arguments.seconds, whole_bytes)
        figures = medians(take, arguments.rounds)
        if (loaded := shard_total(server, "geminga_shard_topics")) < topics:
            raise MeasurementError(f"only {loaded:,.0f} topics stayed in memory")
    memory = Figure("Memory for a scrape", "MiB", growth, limit, "limit", at_most=1)
    return show([*figures, memory], arguments.json)


def main() -> int:
    parser = figures_parser(__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--topics", type=positive(int), default=100_000, metavar="N", help=default)
    add("--level", choices=["namespace", "topic"], default="topic", help=default)
    add("--rate", type=positive(int), default=10_000, help=f"of the producer; {default}")
    add("--seconds", type=positive(float), default=8, help=f"of each half of a round; {default}")
    arguments = parser.parse_args()
    return exit_status(lambda: measure(arguments))
