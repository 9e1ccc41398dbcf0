"""Failing, waiting, reporting, asking over HTTP and running commands."""

import http.client
import json
import subprocess
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

# A stock client waits up to a minute between two attempts to reconnect.
PATIENCE_SECONDS = 90

_started = time.monotonic()


class Failure(Exception):
    """The run did not show what it was meant to."""


def say(text: str) -> None:
    print(f"{time.monotonic() - _started:7.1f} s  {text}", flush=True)


def wait_until(condition: Callable[[], Any], what: str, pause: float = 0.05) -> Any:
    """Returns what `condition` came to."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise Failure(f"waited {PATIENCE_SECONDS} s in vain for {what}")
        time.sleep(pause)
    return found


def fetch(host: str, port: int, path: str, seconds: float = 2, method: str = "GET") -> bytes | None:
    """The body of a successful answer, after one redirect at most."""
    for _ in range(2):
        connection = http.client.HTTPConnection(host, port, timeout=seconds)
        try:
            connection.request(method, path)
            response = connection.getresponse()
            if response.status != 307:
                return response.read() if response.status in (200, 204) else None
            target = urlsplit(response.headers["Location"])
            host, path = str(target.hostname), f"{target.path}?{target.query}"
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()
    return None


def fetch_json(host: str, port: int, path: str, seconds: float = 2) -> Any:
    return json.loads(fetch(host, port, path, seconds) or "null")


def run(*command: str, stdin: str = "") -> str:
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise Failure(f"{command[0]} is not installed") from None
    if done.returncode != 0:
        raise Failure(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout
