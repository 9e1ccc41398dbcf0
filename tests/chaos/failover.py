"""How long publishing pauses when one of three nodes goes, whatever that node was doing."""

import itertools
import random
import statistics
import time
from collections import Counter, defaultdict

from cluster import Cluster, Options, Server, all_in_one
from contenders import Contenders
from measurements import Targets, owner_of
from support import Failure, fetch, say, wait_until
from workload import Style, Workload

# Enough that every node can own one.
TOPICS = [f"topic{number}" for number in range(6)]
RATE = 300
# As the stock client has it.
DEFAULTS = Style(timeout_ms=30_000)
# Each way to end a node, with the longest that any producer may then go without a receipt.
WAYS = {"kill -9": (Server.kill, 3), "a graceful stop": (Server.stop, 1)}
# The node stays away for less than its lease, or for longer.
AWAY_SECONDS = (0.5, 6.0)


def longest_silence(workload: Workload, topic: str, since: float, until: float) -> float:
    """The longest wait for a receipt that began in this time. One must have come after it."""
    sends = workload.histories[topic].acknowledged()
    receipts = sorted(send.ended for send in sends if send.ended > since)
    waits = itertools.pairwise([since, *receipts])
    return max(after - before for before, after in waits if before < until)


def owned_by(cluster: Cluster, node: Server) -> list[str]:
    return [topic for topic in TOPICS if owner_of(cluster, topic) is node]


def share_out(cluster: Cluster, workload: Workload, node: Server) -> None:
    """A node that has been away owns nothing, until the namespace is unloaded."""

    def owns_some() -> bool:
        if owned_by(cluster, node):
            return True
        fetch(node.host.address, 8080, "/admin/v2/namespaces/public/default/unload", 30, "PUT")
        workload.await_receipts()
        return False

    wait_until(owns_some, f"{node.name} to own a topic")


class Trials:
    def __init__(self, cluster: Cluster, workload: Workload, options: Options) -> None:
        # By the way that a node ended, and what it was.
        self.pauses: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.killed: Counter[Server] = Counter()
        self._cluster = cluster
        self._workload = workload
        self._chance = random.Random(options.seed)

    def leader(self) -> Server:
        return self._cluster.await_leader()

    def follower(self) -> Server:
        leader = self.leader()
        others = [node for node in self._cluster.having("broker") if node is not leader]
        return min(others, key=self.killed.__getitem__)

    def run(self, way: str, victim: Server) -> None:
        cluster, workload, leader = self._cluster, self._workload, self.leader()
        leads = victim is leader
        share_out(cluster, workload, victim)
        # At any point between two heartbeats, and in the renewal of its lease.
        cluster.watch(self._chance.uniform(1, 2))
        owned = owned_by(cluster, victim)
        if not owned or cluster.leader() is not leader:
            raise Failure("a healthy cluster has changed a topic's owner or its leader")

        since = time.monotonic()
        WAYS[way][0](victim)
        workload.await_receipts()
        # What shows that it was the owner, and the leader, is that others now are.
        alive = next(node for node in cluster.having("broker") if node is not victim)
        heirs = {cluster.owner(topic, alive) for topic in owned}
        successor = cluster.leader([it for it in cluster.having("coord") if it is not victim])
        if heirs & {None, victim} or successor is None:
            raise Failure(f"publishing goes on, but not all that {victim.name} had has moved")
        if not leads and successor is not leader:
            raise Failure(f"{leader.name} lost the lead when only {victim.name} went")
        cluster.watch(self._chance.uniform(*AWAY_SECONDS))
        cluster.start()
        cluster.await_leader()
        until = time.monotonic()
        workload.await_receipts()

        pause, topic = max((longest_silence(workload, it, since, until), it) for it in TOPICS)
        was = "the leader and an owner" if leads else "an owner"
        self.pauses[way, was].append(pause)
        self.killed[victim] += way == "kill -9"
        say(
            f"{way} of {victim.name}, {was} (of {' '.join(owned)}; {successor.name} now leads):"
            f" no receipt from {topic} for {pause:.2f} s"
        )


def failover(options: Options) -> None:
    """how long publishing pauses when each node is killed, and when it stops gracefully"""
    targets = Targets()
    with (
        Cluster(options, all_in_one(options), {}) as cluster,
        Contenders(cluster, options) as rivals,
    ):
        cluster.start()
        workload = Workload(cluster, options)
        for topic in TOPICS:
            workload.add_topic(topic, [DEFAULTS])
        workload.start(RATE, range(100, 101))
        rivals.start()
        trials, deadline = Trials(cluster, workload, options), time.monotonic() + options.seconds
        parts = [trials.leader, trials.follower] if options.store == "coord" else [trials.follower]
        while time.monotonic() < deadline:
            for way, choose in itertools.product(WAYS, parts):
                trials.run(way, choose())
        nodes = cluster.having("broker")
        for node in nodes:
            if not trials.killed[node]:
                trials.run("kill -9", node)
        rivals.stop()
        workload.verify()
        rivals.verify()
    say("killed: " + ", ".join(f"{node.name} {trials.killed[node]} times" for node in nodes))
    for (way, was), each in trials.pauses.items():
        limit = WAYS[way][1]
        figure = f"median {statistics.median(each):.2f} s, worst {max(each):.2f} s of {len(each)}"
        targets.compare(f"after {way} of {was}: {figure}", f"{limit} s", max(each) <= limit)
    sends = workload.sends()
    done = sum(send.id is not None for send in sends)
    targets.compare(f"{done} of {len(sends)} sends acknowledged", "all", done == len(sends))
    targets.conclude()
