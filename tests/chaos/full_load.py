"""Three nodes under all the load that they can take, on two cores, must take nobody for dead."""

import os
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

from cluster import Cluster, Options, Server, all_in_one
from generator import Generator
from measurements import Targets, load, owner_of
from support import Failure, fetch, say, wait_until

CORES = 2
# Batches load the disk and the sockets, and single small messages load the shards.
SHAPES = {"batched": ["--size=1KiB", "--batch-bytes=128KiB"], "single": ["--size=100B"]}
SETTINGS = {
    # Several ledgers roll over and are deleted each second, which keeps the disk from filling.
    "log.rollover_bytes": "32MiB",
}
FREE_BYTES_MIN = 4 << 30
BUSY_SHARE_MIN = 0.9
# Of the bytes published, each broker must have taken this share.
BROKER_SHARE_MIN = 0.1

# The signs that a node was taken for dead, each with the series that counts it.
SIGNS = {
    "elections": "geminga_coord_elections_total",
    "changes of leader": "geminga_coord_leader_changes_total",
    "lost leases": "geminga_metadata_leases_lost_total",
    "bookies timed out": 'event="member_timed_out"',
}
# With no spare bookie these cannot happen unless one of those has, so no pause can show them.
FURTHER_SIGNS = {
    "bookies replaced": 'event="ensemble_changed"',
    "shares taken over": 'event="took_share_over"',
}
OF_COORD = ["elections", "changes of leader"]
TAKEOVERS = "bundles taken over"
# Not a sign: a writer does not wait for the slowest of three, and repair fills the gap.
LEFT_BEHIND = "bookies left behind"


def series(node: Server) -> list[tuple[str, float]]:
    page = wait_until(lambda: fetch(node.host.address, 8080, "/metrics", 30), "metrics").decode()
    samples = (line.rpartition(" ") for line in page.splitlines() if line and line[0] != "#")
    return [(name, float(value)) for name, _, value in samples]


def total(samples: list[tuple[str, float]], part: str) -> int:
    return round(sum(value for name, value in samples if part in name))


def signs(nodes: list[Server]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in nodes:
        samples = series(node)
        for sign, part in (SIGNS | FURTHER_SIGNS | {LEFT_BEHIND: '"member_too_slow"'}).items():
            counts[sign] += total(samples, part)
        counts[TAKEOVERS] += node.log.read_bytes().count(b"taking a bundle over")
    return counts


def ticks(cores: list[int]) -> tuple[int, int, int]:
    """The time for which these were idle, waited for the disk, and existed."""
    lines = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    rows = [list(map(int, it[1:9])) for it in lines if it[0] in [f"cpu{core}" for core in cores]]
    return sum(row[3] for row in rows), sum(row[4] for row in rows), sum(map(sum, rows))


def flood(cluster: Cluster, options: Options) -> dict[str, dict]:
    length = f"--duration={options.seconds}s"
    generators = [Generator(cluster, options, it, [*SHAPES[it], length]) for it in SHAPES]
    try:
        while running := [it for it in generators if it.process.poll() is None]:
            for ended in (it for it in generators if it not in running):
                ended.report()
            cluster.watch(1)
            if shutil.disk_usage(cluster.data).free < FREE_BYTES_MIN:
                raise Failure("the disk is nearly full")
    finally:
        for generator in generators:
            generator.process.kill()
            generator.process.wait()
    return {generator.name: generator.report() for generator in generators}


def freeze(cluster: Cluster, topic: str, expected: list[str]) -> None:
    """Shows that the signs do appear, once a node really is gone."""
    nodes, leader = cluster.having("broker"), cluster.await_leader()
    victim = leader if leader in nodes else owner_of(cluster, topic)
    others = [node for node in nodes if node is not victim]
    probes = (f"probe{number}" for number in range(100))
    owned = next((it for it in probes if owner_of(cluster, it) is victim), None)
    if owned is None:
        raise Failure(f"{victim.name} owns no bundle")
    before = {node: signs([node]) for node in nodes}

    def lacking(among: list[Server]) -> list[str]:
        seen = sum((signs([node]) - before[node] for node in among), Counter())
        return [sign for sign in expected if not seen[sign]]

    say(f"freeze {victim.name}, which must give every sign")
    victim.send(signal.SIGSTOP)
    try:
        wait_until(lambda: cluster.owner(owned, others[0]) in others, "its topic to move")
        wait_until(lambda: set(lacking(others)) <= {"lost leases"}, "the others to give up on it")
        wait_until(lambda: total(series(others[0]), 'state="down"'), "its lease to end")
    finally:
        victim.send(signal.SIGCONT)
    wait_until(lambda: not lacking(nodes), "it to notice that its lease is lost")


def full_load(options: Options) -> None:
    """flat out on three nodes and two cores, with no election, lost lease or takeover"""
    cores, targets = sorted(os.sched_getaffinity(0))[:CORES], Targets()
    os.sched_setaffinity(0, cores)
    expected = [it for it in SIGNS if options.store == "coord" or it not in OF_COORD] + [TAKEOVERS]
    with Cluster(options, all_in_one(options), SETTINGS) as cluster:
        nodes = cluster.having("broker")
        # Enough topics that whichever node is frozen, another is writing to it.
        witnesses = [f"witness{number}" for number in range(6)]
        workload = load(cluster, options, witnesses, rate=30, size=100)
        leader, before, ticks_before = cluster.await_leader(), signs(nodes), ticks(cores)
        began = time.monotonic()
        reports = flood(cluster, options)
        idle, waiting, whole = (b - a for a, b in zip(ticks_before, ticks(cores), strict=True))
        say(f"the load lasted {time.monotonic() - began:.0f} s")
        seen, is_same = signs(nodes) - before, cluster.await_leader() is leader
        taken = [total(series(node), "geminga_namespace_in_bytes_total") for node in nodes]
        for shape, report in reports.items():
            done, timeline = report["publish"], report["publish_timeline"]
            say(
                f"{shape}: {done['messages_per_second']:,.0f} messages and"
                f" {done['bytes_per_second'] / 1e6:.0f} MB a second, published and consumed;"
                f" receipts p50 {done['latency']['p50_us'] / 1e3:.0f} ms,"
                f" worst {done['latency']['max_us'] / 1e3:.0f} ms;"
                f" {sum(not it['messages'] for it in timeline)} seconds without one;"
                f" {report['reopened']} producers and consumers followed a planned move"
            )
        busy, least = 1 - idle / whole, min(taken) / sum(taken)
        figure = f"{len(cores)} cores {busy:.0%} busy, with {waiting / whole:.0%} in disk waits"
        targets.compare(figure, f"{BUSY_SHARE_MIN:.0%}", busy >= BUSY_SHARE_MIN)
        figure = f"the idlest broker took {least:.0%} of the bytes"
        targets.compare(figure, f"{BROKER_SHARE_MIN:.0%}", least >= BROKER_SHARE_MIN)
        for sign in (*expected, *FURTHER_SIGNS):
            targets.compare(f"{seen[sign]} {sign}", "none", not seen[sign])
        targets.compare(f"the leader {'stayed' if is_same else 'changed'}", "stays", is_same)
        say(f"{seen[LEFT_BEHIND]} {LEFT_BEHIND} for being the slowest of three")
        freeze(cluster, witnesses[0], expected)
        workload.verify()
    targets.conclude()
