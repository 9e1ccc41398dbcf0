"""Measure how well rates hold, what a noisy tenant costs a quiet one, and what TLS costs.

The exit status is 1 if a target is missed, and 2 if a figure could not be taken.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .figure import Figure, medians, show
from .generator import BATCHED, Generator
from .machine import HOST, MIB, Machine, claimed, exit_status, figures_parser, positive, require
from .process import Command, MeasurementError, output_of, piped, run, say
from .server import Server
from .steady import P99_RATIO_MAX, p99
from .systems.geminga import certify, cluster, standalone
from .workload import select

RATE_SECONDS = 3
# Brokers take a few seconds to settle their shares.
GROUP_SECONDS = 10
RATE_ERROR_MAX = 0.1
WATCH_SECONDS = 10
NOISY_BYTES_PER_SECOND = 20 * MIB
COST_BYTES = 2 << 30


def create_tenant(server: Server, name: str, group: dict[str, int] | None = None) -> str:
    """Returns the name of its one namespace."""
    tenant = {"allowedClusters": ["standalone"]}
    server.admin("PUT", f"tenants/{name}", tenant)
    if group:
        server.admin("PUT", f"resourcegroups/{name}", group)
        server.admin("POST", f"tenants/{name}/resourcegroup/{name}")
    server.admin("PUT", f"namespaces/{name}/main", {})
    return f"{name}/main"


def held_to(what: str, limit: int, figures: Any, unit: str = "messages") -> Figure:
    """Over the whole run, so the burst at its start counts."""
    bounds = (1 - RATE_ERROR_MAX, 1 + RATE_ERROR_MAX)
    return Figure(what, f"{unit}/s", figures[f"{unit}_per_second"], limit, "limit", *bounds)


def flood(generator: Generator, namespace: str, seconds: int, *flags: str | int) -> Any:
    where = ("--topic", f"{namespace}/t", "--duration", f"{seconds}s")
    return generator.run("--mode", "publish", *where, *flags)["publish"]


def drain(generator: Generator, namespace: str, messages: int, *flags: str | int) -> Any:
    backlog = ("--topic", f"{namespace}/t", "--size", "100B", "--messages", messages, *flags)
    generator.run("--mode", "backlog", *backlog)
    return generator.run("--mode", "drain", *backlog)["consume"]


def rates(machine: Machine) -> Iterator[Figure]:
    with standalone(machine) as server:
        generator = Generator(machine, server)

        def limited(name: str, policy: str, field: str, limit: int) -> str:
            namespace = create_tenant(server, name)
            server.admin("POST", f"namespaces/{namespace}/{policy}", {field: limit})
            return namespace

        for limit in (100, 200_000):
            namespace = limited(f"in{limit}", "publishRate", "publishThrottlingRateInMsg", limit)
            shape: tuple[str | int, ...] = ("--size", "100B", "--in-flight", limit // 10)
            yield held_to(
                f"publishRate of {limit:,}",
                limit,
                flood(generator, namespace, RATE_SECONDS, *shape),
            )
        namespace = limited("bytes", "publishRate", "publishThrottlingRateInByte", 50 * MIB)
        published = flood(generator, namespace, RATE_SECONDS, *BATCHED)
        yield held_to("publishRate in bytes", 50 * MIB, published, "bytes")
        for policy, limit in (("dispatchRate", 1000), ("subscriptionDispatchRate", 100_000)):
            namespace = limited(policy, policy, "dispatchThrottlingRateInMsg", limit)
            yield held_to(
                f"{policy} of {limit:,}", limit, drain(generator, namespace, limit * RATE_SECONDS)
            )

    with cluster(machine, machine.binary, select(["332-tcp"])[0], []) as server:
        generator, limit = Generator(machine, server), 10_000
        namespace = create_tenant(server, "in", {"publishRateInMsgs": limit})
        published = flood(generator, namespace, GROUP_SECONDS, "--topics", 32, "--in-flight", 50)
        yield held_to("A group's publish rate, on three brokers", limit, published)
        namespace = create_tenant(server, "out", {"dispatchRateInMsgs": limit})
        consumed = drain(generator, namespace, limit * GROUP_SECONDS, "--topics", 32)
        yield held_to("A group's dispatch rate, on three brokers", limit, consumed)


def neighbours(machine: Machine, rate: int) -> Iterator[Figure]:
    """Tenants show tokens, so that each new connection costs what it would in use."""
    with machine.directory() as keys:
        secret, token = keys / "secret", keys / "token"
        tool: Command = [machine.binary, "token"]
        run(machine.load_cpus, [*tool, "secret-key", secret])
        create: Command = ["create", "--secret-key", secret, "--subject", "app", "--output", token]
        run(machine.load_cpus, [*tool, *create])
        roles = ["--set=auth.anonymous_role=root", "--set=auth.superuser_roles=root"]
        with standalone(machine, f"--set=auth.token_secret_file={secret}", *roles) as server:
            p99s = watch_beside_noise(Generator(machine, server), rate, token)
    before, beside, after = p99s
    say(f"Alone, p99 was {before:,.0f} µs before, and {after:,.0f} µs after")
    what = "A quiet tenant's publish p99 beside a noisy one"
    yield Figure(what, "µs", beside, min(before, after), "alone", at_most=P99_RATIO_MAX)


def watch_beside_noise(generator: Generator, rate: int, token: Path) -> list[float]:
    server, credentials = generator.server, f"--token-file={token}"
    quiet = create_tenant(server, "quiet")
    noisy = create_tenant(server, "noisy", {"publishRateInBytes": NOISY_BYTES_PER_SECOND})
    for namespace in (quiet, noisy):
        server.admin("POST", f"namespaces/{namespace}/permissions/app", ["produce", "consume"])

    def watch() -> float:
        with generator.cued(credentials, "--topic", f"{quiet}/t", "--rate", rate) as load:
            load.begin()
            time.sleep(WATCH_SECONDS)
            return p99(load.end())

    before = watch()
    backlog = ("--mode", "backlog", "--topic", f"{noisy}/t", "--topics", 16, "--connections", 16)
    storm: Command = ["chrt", "--idle", 0, sys.executable, Path(__file__).with_name("storm.py")]
    storm = [*storm, server.address.rpartition(":")[2], token, f"{noisy}/storm", WATCH_SECONDS + 2]
    with (
        generator.cued(credentials, *backlog, politely=True) as flooding,
        piped(generator.machine.load_cpus, storm) as storming,
    ):
        flooding.begin()
        beside, opened = watch(), int(output_of(storming))
        flooded = flooding.end()["publish"]
    if flooded["bytes_per_second"] < 0.8 * NOISY_BYTES_PER_SECOND:
        raise MeasurementError("the noisy tenant did not reach its quota")
    left = flooded["payload_bytes"] / 1e6
    say(f"The noisy tenant opened {opened:,} connections, and left a backlog of {left:.0f} MB")
    server.settle(1)
    return [before, beside, watch()]


def tls_cost(machine: Machine) -> Iterator[Figure]:
    shapes = {"in batches": BATCHED, "unbatched": ("--size", "1KiB")}
    for name, shape in shapes.items():
        with machine.directory() as keys:
            plain, secured = (throughput(machine, keys, is_on, shape) for is_on in (False, True))
        yield Figure(f"TLS, 1 KiB {name}: messages", "/s", secured[0], plain[0], "plain")
        yield Figure(f"TLS, 1 KiB {name}: a CPU-second's", "msg", secured[1], plain[1], "plain")


def throughput(
    machine: Machine, keys: Path, over_tls: bool, shape: tuple[str, ...]
) -> tuple[float, float]:
    """Messages published and consumed in a second, and in a second of the server's CPU time."""
    certify(machine, keys)
    port = machine.free_port()
    settings = [f"cert_file={keys}/node.pem", f"key_file={keys}/node.key"]
    settings += [f"port={port}", f"http_port={machine.free_port()}"]
    with standalone(machine, *(f"--set=tls.{setting}" for setting in settings)) as server:
        if over_tls:
            server.address, shape = (
                f"pulsar+ssl://{HOST}:{port}",
                (*shape, f"--ca-file={keys}/ca.pem"),
            )
        server.settle(0.2)
        began = server.cpu_seconds()
        consumed = Generator(machine, server).run(*shape, "--bytes", COST_BYTES)["consume"]
        busy = server.cpu_seconds() - began
    return consumed["messages_per_second"], consumed["messages"] / busy


def measure(arguments: argparse.Namespace) -> bool:
    require("chrt")
    with claimed(arguments, 2 * COST_BYTES) as machine:
        parts = {
            "rates": lambda: rates(machine),
            "neighbours": lambda: neighbours(machine, arguments.rate),
            "tls": lambda: tls_cost(machine),
        }
        figures = [it for name in arguments.only for it in medians(parts[name], arguments.rounds)]
    return show(figures, arguments.json)


def main() -> int:
    parser, parts = figures_parser(__doc__), ["rates", "neighbours", "tls"]
    add = parser.add_argument
    add("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    rate_help = "1 KiB messages a second, of the quiet tenant; default: %(default)s"
    add("--rate", type=positive(int), default=1000, metavar="N", help=rate_help)
    arguments = parser.parse_args()
    return exit_status(lambda: measure(arguments))
