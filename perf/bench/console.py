"""Time the console's requests on a huge namespace, all in memory, and on a small one.

The exit status is 1 if a target is missed, and 2 if something could not be measured.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from .figure import Figure, medians, show
from .machine import claimed, exit_status, figures_parser, positive
from .process import MeasurementError, run
from .scrape import DISK_BYTES, TOPICS_PER_MIB
from .server import Server, request
from .systems.geminga import standalone

PAGE_ITEMS = 25
SMALL_TOPICS = 100
SLOWDOWN_MAX = 2
# For what has to look at every topic. It is the time between two of the console's polls.
WHOLE_MS_MAX = 2000
TRIES = 21


def page(server: Server, namespace: str, search: str, after: str, wanted: int) -> float:
    """The seconds that it takes to fill a page, in as many requests as the console would make."""
    began, found = time.perf_counter(), 0
    while found < PAGE_ITEMS:
        query = f"figures=true&limit={PAGE_ITEMS - found}&search={search}&after={after}"
        path = f"/geminga/v1/topics/public/{namespace}?{query}"
        answer = json.loads(request(server.http_port, "GET", path))
        found += sum(item["figures"]["loadedTopics"] for item in answer["items"])
        if (after := answer["next"]) is None:
            break
    if found != wanted:
        raise MeasurementError(f"a page of {namespace} had {found} loaded topics, not {wanted}")
    return time.perf_counter() - began


def activity(server: Server, scope: str, wanted: int) -> float:
    began = time.perf_counter()
    answer = json.loads(request(server.http_port, "GET", f"/geminga/v1/activity/public/{scope}"))
    if (loaded := answer["total"]["loadedTopics"]) != wanted:
        raise MeasurementError(f"{scope} had {loaded} topics in memory, not {wanted}")
    return time.perf_counter() - began


def one_round(server: Server, topics: int) -> Iterator[Figure]:
    takes: list[tuple[str, Callable[[str], float]]] = [
        ("The first page", lambda it: page(server, it, "", "", PAGE_ITEMS)),
        ("A page in the middle", lambda it: page(server, it, "", "fleet-5", PAGE_ITEMS)),
        ("One topic's figures", lambda it: activity(server, f"{it}/persistent/fleet-7", 1)),
    ]
    for name, take in takes:
        pairs = [(take("large") * 1e6, take("small") * 1e6) for _ in range(TRIES)]
        large, small = map(statistics.median, zip(*pairs, strict=True))
        yield Figure(name, "µs", large, small, f"{SMALL_TOPICS} topics", at_most=SLOWDOWN_MAX)
    for name, seconds in [
        ("A search of every name", page(server, "large", "nothing", "", 0)),
        ("The namespace's figures", activity(server, "large", topics)),
    ]:
        yield Figure(name, "ms", seconds * 1e3, WHOLE_MS_MAX, "limit", at_most=1)


def measure(arguments: argparse.Namespace) -> bool:
    topics = max(arguments.topics, SMALL_TOPICS)
    flags = [f"--memory={1024 + topics // TOPICS_PER_MIB}MiB"]
    flags += ["--set=broker.idle_topic_seconds=86400"]
    with claimed(arguments, DISK_BYTES) as machine, standalone(machine, *flags) as server:
        for namespace, count in (("small", SMALL_TOPICS), ("large", topics)):
            server.admin("PUT", f"namespaces/public/{namespace}")
            fleet = ["perf", "fleet", "create", "--url", server.address, "--topics", count]
            run(machine.load_cpus, [machine.binary, *fleet, f"--topic=public/{namespace}/fleet"])
        figures = medians(partial(one_round, server, topics), arguments.rounds)
    return show(figures, arguments.json)


def main() -> int:
    parser = figures_parser(__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--topics", type=positive(int), default=100_000, metavar="N", help=default)
    arguments = parser.parse_args()
    return exit_status(lambda: measure(arguments))
