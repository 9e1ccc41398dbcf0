"""Child processes: started on given CPUs, accounted for, and never left behind."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Child = subprocess.Popen[str]
Command = Sequence[str | int | Path]

# Set by --verbose.
show_commands = False


class MeasurementError(Exception):
    """A figure could not be taken."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def cpu_list(cpus: Collection[int]) -> str:
    return ",".join(map(str, sorted(cpus)))


@contextmanager
def started(cpus: Collection[int], command: Command, **options: Any) -> Iterator[Child]:
    """Run a command, and kill it afterwards: nothing that a benchmark stores is kept."""
    words = list(map(str, command))
    if show_commands:
        say("$ " + shlex.join(words))
    # The kernel ends it if this process is killed, even while it is frozen.
    wrapper = ["setpriv", "--pdeathsig", "KILL", "taskset", "--cpu-list", cpu_list(cpus)]
    with subprocess.Popen([*wrapper, *words], text=True, errors="replace", **options) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def piped(cpus: Collection[int], command: Command, **options: Any) -> Iterator[Child]:
    with started(cpus, command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as child:
        yield child


def output_of(child: Child, seconds_max: float | None = None) -> str:
    """Wait for a piped child to succeed."""
    assert isinstance(child.args, list)
    name = Path(child.args[6]).name
    try:
        output, errors = child.communicate(timeout=seconds_max)
    except subprocess.TimeoutExpired:
        raise MeasurementError(f"{name} had not ended after {seconds_max:.0f} s") from None
    if child.returncode != 0:
        reason = last_lines(errors.strip() or output)
        raise MeasurementError(f"{name} ended with status {child.returncode}: {reason}")
    return output


def run(cpus: Collection[int], command: Command, **options: Any) -> str:
    with piped(cpus, command, stdin=subprocess.DEVNULL, **options) as child:
        return output_of(child)


def json_from(cpus: Collection[int], command: Command) -> Any:
    return json.loads(run(cpus, command))


def last_lines(text: str) -> str:
    return "\n".join(line[:300] for line in text.strip().splitlines()[-12:])


def wait_until(
    condition: Callable[[], bool], failure: str, seconds_max: float, interval: float = 0.05
) -> None:
    deadline = time.monotonic() + seconds_max
    while not condition():
        if time.monotonic() > deadline:
            raise MeasurementError(f"{failure} after {seconds_max:.0f} s")
        time.sleep(interval)


def counter(pid: int, file: str, name: str) -> int:
    for line in Path(f"/proc/{pid}/{file}").read_text().splitlines():
        if line.startswith(f"{name}:"):
            return int(line.split()[1])
    raise MeasurementError(f"the server has no {name} in /proc; it may have died")


def cpu_seconds(pid: int) -> float:
    """User and kernel time of all threads, by the clock that clock_getcpuclockid(3) names."""
    return time.clock_gettime(~pid << 3 | 2)


def threads(pid: int) -> Iterator[tuple[int, str]]:
    for task in Path(f"/proc/{pid}/task").iterdir():
        try:
            yield int(task.name), (task / "comm").read_text(errors="replace").strip()
        except (FileNotFoundError, ProcessLookupError):
            continue


def pin(pid: int, cpus: Collection[int], chosen: Callable[[str], bool] = lambda _: True) -> None:
    # The second pass catches threads that were born during the first.
    for _ in range(2):
        for thread, name in threads(pid):
            try:
                if chosen(name):
                    os.sched_setaffinity(thread, cpus)
            except ProcessLookupError:
                continue
