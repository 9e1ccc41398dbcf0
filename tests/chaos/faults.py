"""Random kills, pauses, partitions and wipes under load, and then checks of what clients saw."""

import itertools
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cluster import Cluster, Options, Server, all_in_one
from contenders import Contenders
from network import Cut, Host
from support import PATIENCE_SECONDS, Failure, say, wait_until
from workload import Style, Workload, ledgers

# Beside etcd or ZooKeeper. The fourth bookie is a spare, so that ensembles change.
NODES = {f"broker{n}": "broker" for n in (1, 2, 3)} | {f"bookie{n}": "bookie" for n in (1, 2, 3, 4)}
SMALL_LEDGERS = {
    "log.rollover_entries": "100",
    "log.cursor_changes_bytes": "16KiB",
    "storage.segment_bytes": "1MiB",
}
TOPICS = [f"topic{number}" for number in range(6)]
RATE = 300

ACTIONS = ["kill", "pause", "partition", "one-way"]
CUTS = ACTIONS[2:]
# From well under a lease of 3 s to well over one.
LENGTH_SECONDS = (0.5, 6.0)
# After each round of all the kinds, so that clients which have backed off come back.
CALM_SECONDS = 8
# Of what was sent during the faults, at least this share must have had its receipt during them.
ACKNOWLEDGED_SHARE_MIN = 0.1


# An action, and whom it is aimed at: a role, the store's leader or a follower, or all servers.
Kind = tuple[str, str]


@dataclass(frozen=True)
class Plan:
    kinds: list[Kind]
    # Between the beginnings of two faults, which therefore often overlap.
    gap_seconds: tuple[float, float]


# Any two faults at once stop a cluster of three, so here they overlap less.
FOR_THREE_NODES = Plan(
    [*itertools.product(ACTIONS, ["leader", "follower"]), ("kill", "all"), ("wipe", "coord")],
    gap_seconds=(1.5, 6.0),
)
FOR_SEPARATE_ROLES = Plan(
    [*itertools.product(ACTIONS, ["broker", "bookie", "leader", "follower"]), ("kill", "all")],
    gap_seconds=(0.5, 2.5),
)


@dataclass
class Fault:
    kind: Kind
    servers: list[Server]
    ends: float
    # Undoes it, and tells whether it had any effect.
    heal: Callable[[], bool]


class Nemesis:
    def __init__(self, cluster: Cluster, plan: Plan, seed: int) -> None:
        self.fired: Counter[Kind] = Counter()
        # Each server that was found to lead the store, when it was not the one before.
        self.leaders: list[Server] = []
        self._cluster = cluster
        self._plan = plan
        self._seed = seed
        self._active: list[Fault] = []

    def run(self, seconds: float) -> None:
        """Goes on beyond `seconds`, if that is too short for every kind of fault."""
        deadline, kinds = time.monotonic() + seconds, self._plan.kinds
        chance = random.Random(self._seed)
        deck: list[Kind] = []
        while time.monotonic() < deadline or self._owed():
            if time.monotonic() > deadline + 2 * PATIENCE_SECONDS:
                raise Failure(f"these faults never had any effect: {self._owed()}")
            # A partition that dropped nothing is tried again before the next round.
            deck = deck or chance.sample(owed := self._owed() or kinds, len(owed))
            self._inject(deck.pop(), random.Random(chance.random()))
            self._wait(time.monotonic() + chance.uniform(*self._plan.gap_seconds))
            if not deck and not self._owed():
                self._wait(min(deadline, time.monotonic() + CALM_SECONDS))
            # Only its end tells whether a partition has dropped anything.
            if time.monotonic() >= deadline and not self._owed():
                self._outlast_all()
        self._outlast_all()

    def _owed(self) -> list[Kind]:
        tried = {*self.fired, *(fault.kind for fault in self._active)}
        owed = [kind for kind in self._plan.kinds if kind not in tried]
        # Brief faults may all leave the leader in place.
        return owed or [("kill", "leader")] * (len(self.leaders) < 2)

    def _outlast_all(self) -> None:
        self._wait(max((fault.ends for fault in self._active), default=0))

    def _wait(self, until: float) -> None:
        while True:
            now = time.monotonic()
            for fault in [fault for fault in self._active if fault.ends <= now]:
                self._active.remove(fault)
                if fault.heal():
                    self.fired[fault.kind] += 1
            if now >= until:
                return
            self._cluster.watch(0.05)

    def _spared(self, role: str) -> list[Server]:
        struck = [server for fault in self._active for server in fault.servers]
        return [server for server in self._cluster.having(role) if server not in struck]

    def _await(self, find: Callable[[], Any], what: str) -> Any:
        """Faults go on ending meanwhile."""
        return wait_until(lambda: self._wait(0) or find(), what, pause=0.2)

    def _leader(self) -> Server | None:
        leader = self._cluster.leader(self._spared("coord"))
        if leader and [leader] != self.leaders[-1:]:
            self.leaders.append(leader)
        return leader

    def _choose(self, target: str, chance: random.Random) -> Server:
        if target == "leader":
            return self._await(self._leader, "a leader of the store")
        if target == "follower":

            def followers() -> list[Server]:
                leader, spared = self._leader(), self._spared("coord")
                # The leader is known, or may be among those that are struck.
                is_led = leader or spared != self._cluster.having("coord")
                return [each for each in spared if is_led and each is not leader]

            return chance.choice(self._await(followers, "a follower"))
        spared = self._await(lambda: self._spared(target), f"a {target} that is not struck")
        server, topic = chance.choice(spared), chance.choice(TOPICS)
        # A broker that owns nothing would not be missed.
        owner = self._cluster.owner(topic, server, seconds=0.2) if target == "broker" else None
        return owner if owner in spared else server

    def _kill_all(self, kind: Kind, seconds: float) -> None:
        """Whatever is paused or killed already stays dead as long. Partitions go on."""
        for fault in [fault for fault in self._active if fault.kind[0] not in CUTS]:
            self._active.remove(fault)
            self.fired[fault.kind] += 1
        self._cluster.kill()

        def heal() -> bool:
            for server in self._cluster.servers:
                server.start()
            return True

        self._active.append(Fault(kind, self._cluster.servers, time.monotonic() + seconds, heal))

    def _inject(self, kind: Kind, chance: random.Random) -> None:
        action, target = kind
        seconds = chance.uniform(*LENGTH_SECONDS)
        if target == "all":
            self._await(lambda: all(it.kind != kind for it in self._active), "the last restart")
            self._kill_all(kind, seconds)
            return
        if action == "wipe":
            # No more than one copy may be lost. Any other fault may strike while it is replaced.
            self._outlast_all()
            self._cluster.await_whole()
        server = self._choose(target, chance)
        cuts, detail = [], ""
        if action == "wipe":
            self._cluster.wipe(server)
        elif action == "kill":
            server.kill()
        elif action == "pause":
            server.send(signal.SIGSTOP)
        else:
            own, others = [server.host], self._far_side(server, chance)
            ways = {"from": (others, own), "to": (own, others)}
            chosen = list(ways) if action == "partition" else [chance.choice(list(ways))]
            cuts = [Cut(*ways[way]) for way in chosen]
            detail = f": nothing {' or '.join(chosen)} {' '.join(host.name for host in others)}"
        say(f"{action} {server.name} ({target}) for {seconds:.1f} s{detail}")

        def heal() -> bool:
            if action in ("kill", "wipe"):
                server.start()
            elif action == "pause":
                server.send(signal.SIGCONT)
            return not cuts or sum(cut.heal() for cut in cuts) > 0

        self._active.append(Fault(kind, [server], time.monotonic() + seconds, heal))

    def _far_side(self, server: Server, chance: random.Random) -> list[Host]:
        others = [each.host for each in self._cluster.servers if each is not server]
        return chance.choice(
            [
                [*others, self._cluster.network.clients],
                others,
                # A broker then loses its lease while it still has clients and bookies.
                [each.host for each in self._cluster.having("coord") if each is not server],
                chance.sample(others, len(others) // 2),
            ]
        )


def faults(options: Options) -> None:
    """random kills, pauses and partitions of nodes and of the store's members, and wipes"""
    nodes, plan = NODES, FOR_SEPARATE_ROLES
    if options.store == "coord":
        nodes, plan = all_in_one(options), FOR_THREE_NODES
    with Cluster(options, nodes, SMALL_LEDGERS) as cluster, Contenders(cluster, options) as rivals:
        cluster.start()
        workload = Workload(cluster, options)
        for number, topic in enumerate(TOPICS):
            styles = [Style(batching=number % 2 == 0), Style(number % 2 == 1, timeout_ms=2000)]
            workload.add_topic(topic, styles, kept=number < 4)
        workload.start(RATE, range(2000))
        rivals.start()
        nemesis = Nemesis(cluster, plan, options.seed)
        began = time.monotonic()
        nemesis.run(options.seconds)
        ended = time.monotonic()
        say("healed")
        rivals.stop()
        workload.verify()
        rivals.verify()

    say("fired: " + ", ".join(f"{nemesis.fired[kind]} {' '.join(kind)}" for kind in plan.kinds))
    say(f"the store was seen to change its leader {len(nemesis.leaders) - 1} times")
    during = [send for send in workload.acknowledged() if began < send.began and send.ended < ended]
    share = len(during) / (RATE * (ended - began))
    say(
        f"during the faults, {share:.0%} of the load was acknowledged, in {ledgers(during)} ledgers"
    )
    if share < ACKNOWLEDGED_SHARE_MIN or ledgers(during) <= len(TOPICS):
        raise Failure("too little was acknowledged during the faults for the history to mean much")
