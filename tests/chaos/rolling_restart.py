"""Each node in turn is restarted as docs/cluster.md says, and no publish may fail."""

import time

from cluster import Cluster, Options, Server, all_in_one
from generator import Generator
from history import Outcome
from measurements import begun
from support import Failure, fetch, say, wait_until
from workload import Style, Workload

# The stock client's defaults: a send fails after 30 s, or at once when 1,000 wait before it.
STYLES = [Style(batching, timeout_ms=30_000) for batching in (False, True)]
TOPICS_EACH = 3
STOCK_RATE = 600


def restart(cluster: Cluster, server: Server, sign: str) -> None:
    began = time.monotonic()
    server.stop()
    stopped = time.monotonic()
    # So that it has something to catch up on.
    cluster.watch(1)
    server.start()
    wait_until(lambda: cluster.check() or fetch(server.host.address, 8080, sign), sign, pause=0.5)
    away = time.monotonic() - stopped
    say(
        f"{server.name} stopped in {stopped - began:.1f} s, and the next could go {away:.1f} s later"
    )


def rolling_restart(options: Options) -> None:
    """three nodes and a proxy are restarted in turn under load, and no send fails"""
    with Cluster(options, all_in_one(options) | {"proxy": "proxy"}, {}) as cluster:
        cluster.start()
        (proxy,), nodes = cluster.having("proxy"), cluster.having("broker")
        workload = Workload(cluster, options)
        for number in range(TOPICS_EACH):
            workload.add_topic(f"direct{number}", STYLES)
            workload.add_topic(f"proxied{number}", STYLES, through=proxy)
        workload.start(STOCK_RATE, range(100, 2000))
        flags = ["--size=1KiB", f"--rate={options.rate}", "--cued"]
        heavy = Generator(cluster, options, "heavy", flags)
        began = time.monotonic()
        heavy.begin()
        for node in nodes:
            cluster.watch(options.seconds / len(nodes))
            restart(cluster, node, "/geminga/v1/caught-up")
        restart(cluster, proxy, "/status.html")
        workload.await_receipts()
        ended = time.monotonic()
        report = heavy.end()
        workload.verify()

    done = report["publish"]
    say(
        f"beside them {done['messages']:,} messages of 1 KiB were confirmed and arrived, at"
        f" {done['messages_per_second']:,.0f} a second; the slowest receipt took"
        f" {done['latency']['max_us'] / 1e6:.2f} s, and {report['reopened']} clients were sent away"
    )
    sends = begun(workload.sends(), began, ended)
    for way in ("direct", "proxied"):
        own = [it for it in sends if it.producer.startswith(way)]
        if failed := sum(it.outcome is not Outcome.OK for it in own):
            raise Failure(f"{failed} of {len(own)} {way} sends failed")
        slowest = max(it.ended - it.began for it in own)
        say(f"all {len(own):,} {way} sends were confirmed, the slowest after {slowest:.2f} s")
    if not report["reopened"]:
        raise Failure("no topic of the heavy load ever moved")
