"""Offload a topic to SeaweedFS, and compare reading it back with downloading its objects.

The exit status is 1 if a target is missed, and 2 if a figure could not be taken.
"""

import argparse
import json
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .figure import Figure, medians, show
from .generator import BATCHED, Generator
from .machine import HOST, TARGET, Machine, claimed, exit_status, figures_parser, positive, require
from .process import Command, MeasurementError, json_from, run, say
from .server import Server, empty_server
from .systems.geminga import standalone

READ_RATIO_MIN = 0.7
# A node that stores nothing comes down to this much disk, in this time.
LEFT_BYTES_MAX, FREEING_SECONDS = 1 << 30, 60
WAIT_SECONDS_MAX = 1800
TOPIC = "persistent/public/default/cold"
BUCKET, KEY_ID, SECRET = "cold", "bench", "only-for-loopback"


@dataclass(frozen=True)
class Seaweed:
    machine: Machine
    server: Server
    filer_port: int

    def curl(self, *words: str | int | Path) -> str:
        signed: Command = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY_ID}:{SECRET}"]
        plain: Command = ["curl", "--no-progress-meter", "--fail", "--noproxy", "*"]
        header = "x-amz-content-sha256: UNSIGNED-PAYLOAD"
        return run(self.machine.load_cpus, [*plain, *signed, "--header", header, *words])

    def warm_up(self) -> None:
        """A bucket's first write can take many seconds."""
        url = f"{self.server.address}/{BUCKET}/first"
        self.curl("--request", "PUT", "--data", "first", url)
        self.curl("--request", "DELETE", url)

    def create_bucket(self) -> bool:
        try:
            self.curl("--request", "PUT", f"{self.server.address}/{BUCKET}")
        except MeasurementError:
            return False
        return True

    def objects(self) -> dict[str, int]:
        url = f"http://{HOST}:{self.filer_port}/buckets/{BUCKET}/?limit=100000"
        entries = json.loads(self.curl("--header", "Accept: application/json", url))["Entries"]
        return {Path(entry["FullPath"]).name: entry["FileSize"] for entry in entries or []}

    def download(self, objects: dict[str, int], at_once: int) -> float:
        """Bytes a second, for whole objects that are thrown away."""
        listing = self.server.directory / "urls"
        urls = (f"{self.server.address}/{BUCKET}/{name}" for name in objects)
        listing.write_text("".join(f"url = {url}\noutput = /dev/null\n" for url in urls))
        parallel: Command = ["--parallel", "--parallel-max", at_once] if at_once > 1 else []
        began = time.monotonic()
        sizes = self.curl(*parallel, "--write-out", "%{size_download}\n", "--config", listing)
        seconds, total = time.monotonic() - began, sum(objects.values())
        if sum(map(int, sizes.split())) != total:
            raise MeasurementError("the download is incomplete")
        return total / seconds


@contextmanager
def seaweed(machine: Machine, weed: Path) -> Iterator[Seaweed]:
    with empty_server(machine) as server:
        key = {"accessKey": KEY_ID, "secretKey": SECRET}
        identity = {"name": KEY_ID, "actions": ["Admin"], "credentials": [key]}
        (server.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (server.directory / "secret").write_text(SECRET)
        ports = {part: machine.free_port(2) for part in ("master", "volume", "filer", "s3")}
        flags = [f"-{part}.port={port}" for part, port in ports.items()]
        flags += [f"-{part}.port.grpc={port + 1}" for part, port in ports.items()]
        flags += [f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-dir=."]
        flags += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-volume.max=100"]
        flags += ["-filer.localSocket=filer", "-s3.localSocket=s3", "-volume.minFreeSpace=1GiB"]
        server.spawn(machine.server_cpus, [weed, "server", *flags])
        server.address = f"http://{HOST}:{ports['s3']}"
        store = Seaweed(machine, server, ports["filer"])
        server.wait_for(store.create_bucket, interval=0.5)
        store.warm_up()
        yield store


def offload(server: Server) -> float:
    """Returns the seconds that it took, once the bookie has let go of every ledger."""

    def is_done() -> bool:
        ledgers = json.loads(server.admin("GET", f"{TOPIC}/internalStats"))["ledgers"]
        return all(ledger["bookkeeperDeleted"] for ledger in ledgers if ledger["entries"])

    server.admin("PUT", f"{TOPIC}/unload")
    began = time.monotonic()
    server.admin("PUT", f"{TOPIC}/offload")
    server.wait_for(is_done, "the topic was not offloaded", 0.2, WAIT_SECONDS_MAX)
    return time.monotonic() - began


def objects_in_use(store: Seaweed, server: Server) -> dict[str, int]:
    """A write of an attempt that was given up may land late, and is deleted only after an hour."""
    given_up = tuple(re.findall(r"for now: cannot write (\d+-\w+-)", server.log()))
    return {name: size for name, size in store.objects().items() if not name.startswith(given_up)}


def read_back(generator: Generator, shape: Command) -> float:
    """Payload a second. The consumer checks each entry's checksum, their order and their count."""
    generator.server.admin("PUT", f"{TOPIC}/unload")
    earliest = {"ledgerId": -1, "entryId": -1}
    generator.server.admin("PUT", f"{TOPIC}/subscription/perf-0", earliest)
    began = time.monotonic()
    drain = generator.command(["--mode", "drain", *shape], politely=False)
    consumed: Any = json_from(generator.machine.load_cpus, drain)["consume"]
    return float(consumed["payload_bytes"] / (time.monotonic() - began))


def figures_for(machine: Machine, store: Seaweed, arguments: argparse.Namespace) -> list[Figure]:
    settings = [f"url=s3://{BUCKET}", f"endpoint={store.server.address}", "deletion_lag_seconds=0"]
    settings += [f"access_key_id={KEY_ID}", f"secret_file={store.server.directory}/secret"]
    flags = [f"--set=offload.{setting}" for setting in settings]
    flags += ["--shards=1", "--set=broker.retention_seconds=-1", "--set=broker.retention_mib=-1"]
    flags += [f"--set={setting}" for setting in arguments.set]
    with standalone(machine, *flags) as server:
        generator, total = Generator(machine, server), int(arguments.gigabytes * 1e9)
        shape: Command = ["--topic", "cold", *BATCHED, "--bytes", total]
        json_from(machine.load_cpus, generator.command(["--mode", "publish", *shape], False))
        full = server.stored_bytes()
        seconds, objects = offload(server), objects_in_use(store, server)
        say(f"Offloaded at {total / seconds / 1e6:,.0f} MB/s, as {len(objects):,} objects")
        deadline = time.monotonic() + FREEING_SECONDS
        while server.stored_bytes() > LEFT_BYTES_MAX and time.monotonic() < deadline:
            time.sleep(0.5)
        server.settle(2)
        left = server.stored_bytes()

        def one_round() -> Iterator[Figure]:
            plain, parallel = (store.download(objects, at_once) / 1e6 for at_once in (1, 4))
            read = read_back(generator, shape) / 1e6
            yield Figure("Reading it back", "MB/s", read, plain, "a download", READ_RATIO_MIN)
            yield Figure("The same", "MB/s", read, parallel, "four downloads at once")

        figures = medians(one_round, arguments.rounds)
        say(f"The broker's peak memory was {server.peak_mib():,.0f} MiB")
        server.admin("DELETE", TOPIC)
        server.wait_for(lambda: not objects_in_use(store, server), "objects were left", 0.5)
    bound = LEFT_BYTES_MAX / full
    return [
        *figures,
        Figure("The bookie's disk", "MB", left / 1e6, full / 1e6, "before", None, bound),
    ]


def measure(arguments: argparse.Namespace) -> bool:
    require("curl")
    if not (weed := shutil.which(arguments.weed)):
        raise MeasurementError(f"there is no {arguments.weed}; run `tests/stores --install`")
    with claimed(arguments, 2.2e9 * arguments.gigabytes) as machine:
        # The download gets the very CPUs that the broker and its consumer get.
        machine = replace(machine, server_cpus=machine.cpus, load_cpus=machine.cpus)
        with seaweed(machine, Path(weed).resolve()) as store:
            return show(figures_for(machine, store, arguments), arguments.json)


def main() -> int:
    parser = figures_parser(__doc__)
    add = parser.add_argument
    add("--gigabytes", type=positive(float), default=10, metavar="N", help="default: %(default)s")
    add("--weed", default=str(TARGET / "stores/bin/weed"), help="default: %(default)s")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of the server")
    arguments = parser.parse_args()
    return exit_status(lambda: measure(arguments))
