"""What the comparison needs of a system, and the care that one on a JVM needs in turn."""

import re
import signal
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from ..disk import finish_work
from ..jvm import Jdk
from ..machine import Machine
from ..process import Child, pin
from ..registries import Registries
from ..server import Server
from ..traffic import Pace, Traffic
from ..warmth import WARM_UP_SECONDS, Client, repeat_until_warm
from ..workload import Workload

SETTLE_SECONDS = 0.3
COLLECTOR = r"-XX:\+Use\w+GC"


@dataclass(frozen=True)
class Setup:
    machine: Machine
    registries: Registries
    # For each case, however busy its JVMs still are compiling.
    warm_up_seconds_max: float
    # The user's, for one system: KEY=VALUE, or an option for its JVM.
    overrides: Sequence[str] = ()

    @property
    def settings(self) -> dict[str, str]:
        pairs = (each.partition("=") for each in self.overrides if not each.startswith("-"))
        return {key: value for key, _, value in pairs}

    @property
    def options(self) -> list[str]:
        return [each for each in self.overrides if each.startswith("-")]


class System(ABC):
    def __init__(self, setup: Setup) -> None:
        self.setup, self.machine = setup, setup.machine
        self.topics = (f"run-{number}" for number in count())

    @abstractmethod
    def fetch(self) -> str:
        """Get what it needs, and name its version."""

    @abstractmethod
    def cannot(self, workload: Workload) -> str | None:
        """Why it sits this workload out."""

    @abstractmethod
    def start(self, workload: Workload) -> AbstractContextManager[Server]:
        """A new, empty server."""

    @abstractmethod
    def load(self, server: Server, workload: Workload, pace: Pace) -> Traffic: ...

    @abstractmethod
    def turn(self, workload: Workload, pace: Pace | None) -> AbstractContextManager[Server]:
        """A server for one load, warmed up for it if `pace` is given. Nothing of it runs after."""

    def start_idle(self, workload: Workload) -> AbstractContextManager[Server]:
        """A new server that sets no memory aside for work to come."""
        return self.start(workload)

    def stop(self) -> None:  # noqa: B027
        """End whatever it keeps between turns."""


class JavaSystem(System):
    """Warming up takes minutes, so one server is kept, and frozen between its turns."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.kept: tuple[str, Server] | None = None
        self.warmed: set[tuple[str, bool, bool]] = set()
        self.cleanup = ExitStack()

    @cached_property
    def jdk(self) -> Jdk:
        return Jdk.find()

    @property
    @abstractmethod
    def class_path(self) -> str: ...

    @abstractmethod
    def version(self) -> str: ...

    def fetch(self) -> str:
        return f"{self.version()} ({self.class_path.count('.jar')} jars) on JDK {self.jdk.version}"

    @cached_property
    def client(self) -> Client:
        return Client(self.machine, self.jdk, self.class_path)

    @abstractmethod
    def tidy(self, server: Server) -> None:
        """Have it delete what loads have stored."""

    @abstractmethod
    def is_empty(self, server: Server) -> bool:
        """Whether the files of all that was deleted are gone."""

    def empty(self, server: Server) -> None:
        self.tidy(server)
        server.wait_for(lambda: self.is_empty(server), "the server still held deleted messages")
        finish_work(server.directory)

    def launch(self, server: Server, options: Sequence[str], *main: str | int | Path) -> None:
        cpus, temporary = self.machine.server_cpus, f"-Djava.io.tmpdir={server.directory}"
        # Of two collectors a JVM takes neither.
        if any(re.fullmatch(COLLECTOR, option) for option in self.setup.options):
            options = [option for option in options if not re.fullmatch(COLLECTOR, option)]
        words = [temporary, *options, *self.setup.options, *main]
        server.spawn(self.machine.cpus, self.jdk.java(cpus, self.class_path, *words))

    def is_calibrated(self, workload: Workload) -> bool:
        return True

    @contextmanager
    def turn(self, workload: Workload, pace: Pace | None) -> Iterator[Server]:
        if self.kept is None or self.kept[0] != workload.quorum:
            self.stop()
            self.kept = workload.quorum, self.cleanup.enter_context(self.start(workload))
        server = self.kept[1]
        [child] = server.children
        try:
            child.send_signal(signal.SIGCONT)
            pin(child.pid, self.machine.server_cpus)
            if pace:
                self.warm_up(server, workload, pace)
            # Timers that fell due while it was frozen fire now.
            server.settle(SETTLE_SECONDS)
            yield server
            self.empty(server)
            child.send_signal(signal.SIGSTOP)
        except BaseException:
            self.stop()
            raise

    def warm_up(self, server: Server, workload: Workload, pace: Pace) -> None:
        smaller = replace(
            workload, backlog=workload.backlog and max(workload.backlog // 2, workload.size)
        )

        def once() -> bool:
            self.tidy(server)
            self.load(server, smaller, replace(pace, seconds=WARM_UP_SECONDS))
            return self.is_calibrated(workload)

        def jvms() -> list[Child]:
            return server.children + self.client.children

        if (kind := (workload.name, pace.java_client, pace.rate is None)) not in self.warmed:
            repeat_until_warm(self.machine, jvms, once, self.setup.warm_up_seconds_max)
            self.empty(server)
            self.warmed.add(kind)

    def stop(self) -> None:
        if self.kept:
            self.client.stop()
        self.kept = None
        self.warmed.clear()
        self.cleanup.close()
