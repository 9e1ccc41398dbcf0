"""`geminga perf run`, for more load than the stock Python client can make."""

import json
import os
import subprocess

from cluster import Cluster, Options
from support import Failure, wait_until

# Each with a producer and a consumer.
TOPICS = 12


class Generator:
    """It fails if a send does, or if a confirmed message does not arrive."""

    def __init__(self, cluster: Cluster, options: Options, name: str, flags: list[str]) -> None:
        self.name = name
        self._output = options.directory / f"{name}.json"
        self._log = options.directory / f"{name}.log"
        command = [
            *("setpriv", "--pdeathsig", "KILL", os.environ["SERVER_BINARY"], "perf", "run"),
            *(f"--url={cluster.service_url()}", f"--topic={name}", f"--topics={TOPICS}"),
            *(*flags, "--timeout=2m", "--json"),
        ]
        with self._output.open("wb") as output, self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=log
            )

    def begin(self) -> None:
        """With `--cued`: starts measuring, once messages flow."""
        wait_until(lambda: "received" in self._log.read_text(), f"the {self.name} load to flow")
        assert self.process.stdin
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def end(self) -> dict:
        self.process.communicate()
        return self.report()

    def report(self) -> dict:
        if self.process.returncode != 0:
            raise Failure(f"the {self.name} load failed: {self._log.read_text()[-1000:]}")
        return json.loads(self._output.read_text())
