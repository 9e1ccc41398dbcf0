"""Each node in turn loses its disk under load, and is started again with nothing else done."""

import time

from cluster import Cluster, Options, all_in_one
from contenders import Contenders
from measurements import SMALL_LEDGERS, TOPICS, begun, load
from support import Failure, say, wait_until


def identities(cluster: Cluster, options: Options) -> set[str]:
    """The ids of the bookies, and of the members of the `coord` group."""
    ids = {f"bookie {it['id']}" for it in wait_until(cluster.bookies, "the bookies")["bookies"]}
    if options.store == "coord":
        status = wait_until(lambda: cluster.store.status(cluster.servers[0].host), "the members")
        ids |= {f"member {it['id']}" for it in status["members"]}
    return ids


def wipe(options: Options) -> None:
    """each of three nodes is wiped and replaced in turn, and every message still reads"""
    with (
        Cluster(options, all_in_one(options), SMALL_LEDGERS) as cluster,
        Contenders(cluster, options) as rivals,
    ):
        workload = load(cluster, options, TOPICS, rate=300, size=1000)
        rivals.start()
        began, left = time.monotonic(), cluster.having("bookie")
        founders, rounds = identities(cluster, options), len(left)
        while left:
            cluster.watch(options.seconds / rounds)
            cluster.await_whole()
            leader = cluster.await_leader()
            victim = leader if leader in left else left[0]
            left.remove(victim)
            say(f"wipe {victim.name}" + (", the leader" if victim is leader else ""))
            cluster.wipe(victim)
            workload.await_receipts()
            started = time.monotonic()
            cluster.start()
            cluster.await_whole()
            say(
                f"its old self had been replaced {time.monotonic() - started:.1f} s after its start"
            )
        if survivors := founders & identities(cluster, options):
            raise Failure(f"these outlived their disks: {', '.join(sorted(survivors))}")
        say(f"none of the first {len(founders)} bookies and members is left")
        ended = time.monotonic()
        rivals.stop()
        workload.verify()
        rivals.verify()
        cluster.await_whole(under_load=False)
        say("no ledger lacks a copy")
    if lost := sum(send.id is None for send in begun(workload.sends(), began, ended)):
        raise Failure(f"{lost} sends had no receipt, though two nodes were always up")
