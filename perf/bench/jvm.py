"""Java: finding a JDK, watching its compiler, and keeping a load tool warm between runs."""

import json
import os
import queue
import re
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .machine import ROOT, Machine
from .process import Child, Command, MeasurementError, last_lines, run, started, threads

VERSION_MIN = 21
SOURCES = ROOT / "perf/java"
JOB_SECONDS_MAX = 300

OPTIONS = [
    # Compiler threads that stay can be asked how much they have done.
    "-XX:-UseDynamicNumberOfCompilerThreads",
    "-XX:+PerfDisableSharedMem",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.net.preferIPv4Stack=true",
    f"-Dlog4j2.configurationFile={(SOURCES / 'log4j2.properties').as_uri()}",
    # What Netty, BookKeeper and Pulsar need for their fast paths.
    "-Dio.netty.tryReflectionSetAccessible=true",
    "-Dio.netty.leakDetection.level=disabled",
    "--enable-native-access=ALL-UNNAMED",
    *(
        f"--add-opens={package}=ALL-UNNAMED"
        for package in (
            "java.base/java.io",
            "java.base/java.lang",
            "java.base/java.nio",
            "java.base/java.util.zip",
            "java.base/jdk.internal.misc",
            "java.base/jdk.internal.platform",
            "java.base/sun.net",
            "java.base/sun.nio.ch",
            "java.management/sun.management",
            "jdk.management/com.sun.management.internal",
        )
    ),
]

# Of the collectors, this leaves a load tool the most of its CPU.
CLIENT_OPTIONS = ["-Xms1g", "-Xmx1g", "-XX:+UseParallelGC", "-XX:+UseTransparentHugePages"]


@dataclass(frozen=True, order=True)
class Jdk:
    version: int
    home: Path

    @staticmethod
    def find() -> "Jdk":
        """The newest of JAVA_HOME and those in /usr/lib/jvm."""
        found = []
        for home in [Path(os.environ.get("JAVA_HOME", "/usr")), *Path("/usr/lib/jvm").glob("*")]:
            if (home / "bin/javac").exists() and (home / "release").exists():
                match = re.search(r'JAVA_VERSION="(\d+)', (home / "release").read_text())
                found += [Jdk(int(match[1]), home)] if match else []
        if not found or max(found).version < VERSION_MIN:
            raise MeasurementError(f"JDK {VERSION_MIN} or later is needed; set JAVA_HOME")
        return max(found)

    def java(self, cpus: Sequence[int], class_path: str, *words: str | int | Path) -> Command:
        """A JVM starts on all CPUs, to be quick about it, but sizes itself for `cpus`."""
        options = [*OPTIONS, f"-XX:ActiveProcessorCount={len(cpus)}"]
        options += ["--sun-misc-unsafe-memory-access=allow"] if self.version >= 23 else []
        return [self.home / "bin/java", *options, "-cp", class_path, *words]

    def compile(self, machine: Machine, class_path: str, *names: str) -> str:
        """Returns the class path with these programs of ours, and the Host, added."""
        classes = machine.scratch / "-".join(["classes", *names])
        sources = [SOURCES / f"{name}.java" for name in ("Host", *names)]
        options: Command = ["-proc:none", "-cp", class_path, "-sourcepath", SOURCES, "-d", classes]
        if not classes.exists():
            run(machine.cpus, [self.home / "bin/javac", *options, *sources])
        return f"{classes}:{class_path}"


def is_compiler(thread_name: str) -> bool:
    return "CompilerThre" in thread_name


def compiler_seconds(child: Child) -> float:
    compilers = [thread for thread, name in threads(child.pid) if is_compiler(name)]
    stats = [Path(f"/proc/{child.pid}/task/{thread}/stat").read_text() for thread in compilers]
    # User and kernel ticks, counted from the field after the name.
    ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def write_properties(file: Path, settings: Mapping[str, object]) -> Path:
    def escaped(value: object) -> str:
        units = str(value).encode("utf-16-be")
        codes = (int.from_bytes(units[at : at + 2]) for at in range(0, len(units), 2))
        return "".join(chr(c) if 32 <= c < 127 and c != 92 else f"\\u{c:04x}" for c in codes)

    file.write_text("".join(f"{key}={escaped(value)}\n" for key, value in settings.items()))
    return file


@dataclass(frozen=True)
class Line:
    time: float
    text: str


class Host:
    """A JVM that runs the main methods it is told to, so that they stay compiled."""

    def __init__(self, child: Child) -> None:
        self.child = child
        self.lines: queue.SimpleQueue[Line] = queue.SimpleQueue()
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self) -> None:
        for text in self.child.stdout or ():
            self.lines.put(Line(time.time(), text.strip()))
        self.lines.put(Line(time.time(), "HOST FAILED"))

    def start(self, *command: str | int) -> None:
        print(*command, sep="\t", file=self.child.stdin, flush=True)

    def wait(self, jobs: int = 1) -> list[Line]:
        """All that is printed until this many jobs have ended."""
        lines: list[Line] = []
        deadline = time.monotonic() + JOB_SECONDS_MAX
        while jobs > 0:
            try:
                line = self.lines.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                line = Line(time.time(), "HOST FAILED: out of time")
            lines.append(line)
            jobs -= line.text == "HOST DONE"
            if line.text.startswith("HOST FAILED"):
                raise MeasurementError(last_lines("\n".join(line.text for line in lines)))
        return lines

    def run(self, *command: str | int) -> list[Line]:
        self.start(*command)
        return self.wait()


def find(lines: Sequence[Line], pattern: str) -> list[tuple[float, re.Match[str]]]:
    """The matching lines, at least one, and when each was printed."""
    found = [(line.time, match) for line in lines if (match := re.match(pattern, line.text))]
    if not found:
        printed = last_lines("\n".join(line.text for line in lines))
        raise MeasurementError(f"the load tool printed no result:\n{printed}")
    return found


def report_in(lines: Sequence[Line]) -> Any:
    """What one of our own load programs printed."""
    return json.loads(find(lines, r'\{"measured.*')[0][1][0])


@contextmanager
def hosting(machine: Machine, jdk: Jdk, class_path: str) -> Iterator[Host]:
    temporary = f"-Djava.io.tmpdir={machine.scratch}"
    command = jdk.java(machine.load_cpus, class_path, *CLIENT_OPTIONS, temporary, "Host")
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with started(machine.load_cpus, command, **streams) as child:
        yield Host(child)
