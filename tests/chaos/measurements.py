"""Scenarios that measure how a cluster bears one fault, and compare the figures with targets.

Those that publish end by checking their history. Their timings need a machine that is doing nothing else.
"""

import os
import random
import signal
import time

from cluster import Cluster, Options, Server, all_in_one
from history import Send
from support import Failure, run, say
from workload import Style, Workload, ledgers

SEPARATE = {"broker1": "broker"} | {f"bookie{number}": "bookie" for number in (1, 2, 3)}
SMALL_LEDGERS = {"log.rollover_entries": "100"}
TOPICS = ["topic0", "topic1", "topic2"]
MIB = 1 << 20


class Targets:
    def __init__(self) -> None:
        self._missed: list[str] = []

    def compare(self, figure: str, target: str, met: bool) -> None:
        say(f"{figure} (target: {target}): {'met' if met else 'MISSED'}")
        if not met:
            self._missed.append(figure)

    def conclude(self) -> None:
        if self._missed:
            raise Failure("missed: " + "; ".join(self._missed))


def load(cluster: Cluster, options: Options, topics: list[str], rate: int, size: int) -> Workload:
    cluster.start()
    workload = Workload(cluster, options)
    for topic in topics:
        workload.add_topic(topic, [Style()])
    workload.start(rate, range(size, size + 1))
    return workload


def owner_of(cluster: Cluster, topic: str) -> Server:
    owner = cluster.owner(topic, cluster.having("broker")[0])
    if owner is None:
        raise Failure(f"a healthy cluster names no owner for {topic}")
    return owner


def begun(sends: list[Send], start: float, end: float) -> list[Send]:
    return [send for send in sends if start <= send.began < end]


def p99_ms(sends: list[Send]) -> float:
    """A send that was refused or never answered counts as endless."""
    waits = sorted(send.ended - send.began if send.id else float("inf") for send in sends)
    return waits[len(waits) * 99 // 100] * 1000


def one_dead(options: Options) -> None:
    """three nodes publish, roll over and create topics with one of them dead"""
    targets = Targets()
    with Cluster(options, all_in_one(options), SMALL_LEDGERS) as cluster:
        workload = load(cluster, options, TOPICS, rate=300, size=100)
        victim = owner_of(cluster, random.Random(options.seed).choice(TOPICS))
        say(f"kill -9 {victim.name}")
        victim.kill()
        workload.await_receipts()
        start, created = time.monotonic(), [f"new{number}" for number in range(3)]
        for topic in created:
            workload.add_topic(topic, [Style()])
            cluster.watch(options.seconds / len(created))
        end = time.monotonic()
        workload.await_receipts()

        sends = begun(workload.sends(), start, end)
        done = sum(send.id is not None for send in sends)
        targets.compare(f"{done} of {len(sends)} sends acknowledged", "all", done == len(sends))
        for topic, history in workload.histories.items():
            count = ledgers(begun(history.sends, start, end))
            targets.compare(f"{topic} wrote to {count} ledgers", "at least 2", count >= 2)
        cluster.start()
        workload.verify()
    targets.conclude()


def frozen_bookie(options: Options) -> None:
    """the broker's memory and p99 receipt latency while one of three bookies is frozen"""
    rate, size, targets = 500, 8 << 10, Targets()
    with Cluster(options, SEPARATE, {"memory": str(128 * MIB)}) as cluster:
        if not cluster.settings["memory"].isdigit():
            raise Failure("this scenario needs `memory` as a plain number of bytes")
        budget = int(cluster.settings["memory"])
        workload = load(cluster, options, TOPICS, rate, size)
        [broker] = cluster.having("broker")

        def observe(seconds: float) -> tuple[list[Send], int]:
            start, peak = time.monotonic(), 0
            while (now := time.monotonic()) < start + seconds:
                cluster.watch(0.1)
                peak = max(peak, broker.memory_bytes())
            workload.await_receipts()
            return begun(workload.sends(), start, now), peak

        observe(2)
        healthy, healthy_peak = observe(min(options.seconds, 60))
        victim = random.Random(options.seed).choice(cluster.having("bookie"))
        say(f"freeze {victim.name}")
        victim.send(signal.SIGSTOP)
        frozen, peak = observe(options.seconds)
        victim.send(signal.SIGCONT)
        workload.verify()

    say(f"{len(frozen) * size // MIB} MiB were published meanwhile, at {rate} messages a second")
    figure = f"broker memory at most {peak // MIB} MiB, and {healthy_peak // MIB} MiB when healthy"
    targets.compare(figure, f"its budget of {budget // MIB} MiB", peak <= budget)
    before, after = p99_ms(healthy), p99_ms(frozen)
    figure = f"p99 receipt latency {after:.2f} ms, and {before:.2f} ms when healthy"
    targets.compare(figure, "twice the healthy figure", after <= 2 * before < float("inf"))
    targets.conclude()


def metadata_down(options: Options) -> None:
    """the whole store is dead for a time; nothing is lost, and the cluster resumes unaided"""
    nodes = dict.fromkeys(all_in_one(options), "broker,bookie")
    with Cluster(options, nodes, SMALL_LEDGERS) as cluster:
        workload = load(cluster, options, TOPICS, rate=300, size=100)
        cluster.watch(random.Random(options.seed).uniform(2, 4))
        say("kill -9 of every member of the store")
        for member in cluster.having("coord"):
            member.kill()
        down = time.monotonic()
        cluster.watch(options.seconds)
        back = time.monotonic()
        cluster.start()
        workload.await_receipts()
        say(f"every producer had new receipts {time.monotonic() - back:.1f} s after its start")
        meanwhile = sum(down < send.ended < back for send in workload.acknowledged())
        say(f"{meanwhile} sends were acknowledged while it was down")
        workload.verify()


def metadata_speed(options: Options) -> None:
    """the latency and the rate of an idle three-member store, by `geminga perf metadata`"""
    with Cluster(options, {}, {}) as cluster:
        cluster.start()
        flags = cluster.store_flags(cluster.await_leader().host)
        for clients in (1, 64):
            command = [os.environ["SERVER_BINARY"], "perf", "metadata", f"--clients={clients}"]
            say(run(*command, f"--duration={options.seconds / 2}s", *flags).strip())
