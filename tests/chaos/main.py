"""Runs one scenario. Start it with `run`, which provides the programs that it needs."""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import measurements
from cluster import Options
from failover import failover
from faults import faults
from full_load import full_load
from geo import geo
from rolling_restart import rolling_restart
from stores import STORES
from support import Failure, say
from wipe import wipe

# Each with its default duration, in seconds.
SCENARIOS = {
    "faults": (faults, 1800),
    "geo": (geo, 300),
    "one-dead": (measurements.one_dead, 60),
    "failover": (failover, 120),
    "full-load": (full_load, 600),
    "wipe": (wipe, 30),
    "rolling-restart": (rolling_restart, 30),
    "frozen-bookie": (measurements.frozen_bookie, 300),
    "metadata-down": (measurements.metadata_down, 60),
    "metadata-speed": (measurements.metadata_speed, 20),
}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("expected a whole number, from 1")
    return int(text)


def setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("expected KEY=VALUE")
    return key, value


def parse() -> argparse.Namespace:
    listed = [f"  {name:15} {run.__doc__} ({time} s)" for name, (run, time) in SCENARIOS.items()]
    parser = argparse.ArgumentParser(
        prog="tests/chaos/run",
        # `run` looks for --store too.
        allow_abbrev=False,
        epilog="\n".join(["scenarios:", *listed]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenario", choices=SCENARIOS, metavar="SCENARIO")
    add = parser.add_argument
    add("--seconds", type=positive, help="how long the faults last")
    add("--rate", type=positive, default=20_000, help="of rolling-restart's heavy load (20000)")
    add("--store", choices=STORES, default="coord", help="of the metadata (coord)")
    add("--transport", choices=["tcp", "tls", "quic"], default="tcp", help="of the links (tcp)")
    add("--seed", type=int, default=random.randrange(1 << 32), help="repeats choices, not timing")
    add("--set", type=setting, action="append", metavar="KEY=VALUE", help="for every node")
    add("--keep", action="store_true", help="keep the logs and the servers' data in any case")
    arguments = parser.parse_args()
    if arguments.scenario == "geo" and arguments.store != "coord":
        parser.error("geo has no choice of --store")
    return arguments


def main() -> int:
    arguments = parse()
    scenario, seconds = SCENARIOS[arguments.scenario]
    Path(os.environ["CHAOS_DIR"]).mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp("", f"{arguments.scenario}-", os.environ["CHAOS_DIR"]))
    options = Options(
        seed=arguments.seed,
        seconds=arguments.seconds or seconds,
        rate=arguments.rate,
        transport=arguments.transport,
        store=arguments.store,
        settings=dict(arguments.set or []),
        directory=directory,
    )
    replay = (
        f"{arguments.scenario} --seconds {options.seconds} --transport {options.transport}"
        f" --store {options.store} --seed {options.seed}"
    )
    # The servers' logs are in UTC.
    say(f"{replay}, from {time.strftime('%H:%M:%S', time.gmtime())} UTC")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    passed = False
    try:
        scenario(options)
        passed = True
    except Failure as failure:
        say(str(failure))
    except KeyboardInterrupt:
        say("interrupted")
    except Exception:  # noqa: BLE001 - the data must go, and the run end, whatever went wrong
        traceback.print_exc()
    if not arguments.keep:
        shutil.rmtree(directory if passed else directory / "data", ignore_errors=True)
    say(f"{'passed' if passed else 'FAILED'}: {replay}")
    if directory.exists():
        say(f"the logs are in {directory}")
    return 0 if passed else 1


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    # The client's threads would go on calling into the interpreter as it shuts down.
    os._exit(status)
