"""Gets JVMs to their full speed, and keeps them there between runs."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from .jvm import Host, Jdk, compiler_seconds, hosting, is_compiler
from .machine import Machine
from .process import Child, pin, say

WARM_UP_SECONDS = 3
WARM_UPS_MAX = 100
# A JVM is warm once its compilers work for less than this share of a run.
COMPILING_SHARE_MAX = 0.1


class Client:
    """A JVM for load tools, which is started when it is first needed and frozen between runs."""

    def __init__(self, machine: Machine, jdk: Jdk, class_path: str) -> None:
        self.launch = partial(hosting, machine, jdk, class_path)
        self.host: Host | None = None
        self.cleanup = ExitStack()

    @property
    def children(self) -> list[Child]:
        return [self.host.child] if self.host else []

    @contextmanager
    def awake(self) -> Iterator[Host]:
        self.host = self.host or self.cleanup.enter_context(self.launch())
        self.host.child.send_signal(signal.SIGCONT)
        try:
            yield self.host
        except BaseException:
            self.stop()
            raise
        self.host.child.send_signal(signal.SIGSTOP)

    def stop(self) -> None:
        self.host = None
        self.cleanup.close()


def repeat_until_warm(
    machine: Machine, jvms: Callable[[], list[Child]], once: Callable[[], bool], seconds_max: float
) -> None:
    """`once` makes a short run, and returns false to ask for another in any case."""
    began = time.monotonic()
    for _ in range(WARM_UPS_MAX):
        # Compiling is over sooner if it may use whichever CPU has time to spare.
        for jvm in jvms():
            pin(jvm.pid, machine.cpus, is_compiler)
        start, before = time.monotonic(), sum(map(compiler_seconds, jvms()))
        is_enough = once()
        now = time.monotonic()
        share = (sum(map(compiler_seconds, jvms())) - before) / (now - start)
        if is_enough and (share < COMPILING_SHARE_MAX or now - began > seconds_max):
            break
    for jvm in jvms():
        pin(jvm.pid, os.sched_getaffinity(jvm.pid), is_compiler)
    say(f"Warmed up for {now - began:.0f} s, until compiling took {share:.0%} of a CPU")
