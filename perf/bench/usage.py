"""What a run costs. A load names its measured window only afterwards, so this keeps samples."""

import os
import threading
import time
from bisect import bisect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from .machine import Machine
from .server import Server

# Each sample takes the load's CPU for a moment. Where latency is measured, that must stay well
# under a thousandth of the time.
INTERVAL_SECONDS, PACED_INTERVAL_SECONDS = 0.04, 0.25


class Sample(NamedTuple):
    time: float
    server_cpu_seconds: float
    load_idle_seconds: float


@dataclass
class Usage:
    samples: list[Sample] = field(default_factory=list)

    def at(self, moment: float) -> Sample:
        index = min(
            max(bisect(self.samples, moment, key=lambda s: s.time), 1), len(self.samples) - 1
        )
        before, after = self.samples[index - 1], self.samples[index]
        share = min(max((moment - before.time) / (after.time - before.time), 0), 1)
        return Sample(*(a + share * (b - a) for a, b in zip(before, after, strict=True)))

    def between(self, start: float, end: float) -> Sample:
        return Sample(*(b - a for a, b in zip(self.at(start), self.at(end), strict=True)))


def idle_seconds(cpus: Collection[int]) -> float:
    """The mean over the CPUs, with waits for the disk."""
    names = {f"cpu{cpu}" for cpu in cpus}
    with open("/proc/stat") as stat:
        rows = [
            row for line in stat if line.startswith("cpu") and (row := line.split())[0] in names
        ]
    return sum(int(row[4]) + int(row[5]) for row in rows) / os.sysconf("SC_CLK_TCK") / len(rows)


@contextmanager
def sampled(machine: Machine, server: Server, is_paced: bool) -> Iterator[Usage]:
    usage, done = Usage(), threading.Event()

    def take() -> None:
        sample = Sample(time.time(), server.cpu_seconds(), idle_seconds(machine.load_cpus))
        usage.samples.append(sample)

    def keep_taking() -> None:
        while not done.wait(PACED_INTERVAL_SECONDS if is_paced else INTERVAL_SECONDS):
            take()

    take()
    sampler = threading.Thread(target=keep_taking)
    sampler.start()
    try:
        yield usage
    finally:
        done.set()
        sampler.join()
        server.check_alive()
    take()
