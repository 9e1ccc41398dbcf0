"""What the kernel counts for the disk under a directory."""

import os
import time
from pathlib import Path

from .process import MeasurementError

# Fields of a block device's `stat`.
WRITES, DISCARDS, FLUSHES = 4, 11, 15

QUIET_SECONDS = 0.1
DISCARD_SECONDS_MAX = 30


def device_of(directory: Path) -> Path | None:
    number = directory.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    if (device / "partition").exists():
        return device.parent
    return device if device.exists() else None


def count(device: Path, field: int) -> int:
    return int((device / "stat").read_text().split()[field])


def syncs(directory: Path) -> int:
    """Cache flushes of the directory's disk, or its writes if it needs no flush to keep one."""
    if not (device := device_of(directory)):
        raise MeasurementError(f"{directory} is not on a block device; try ext4 or XFS")
    cache, fua = ((device / "queue" / name).read_text().strip() for name in ("write_cache", "fua"))
    # A volume on top of other devices counts no flushes of its own.
    is_stacked = any((device / "slaves").iterdir())
    flushed = cache == "write back" and fua == "0" and not is_stacked
    return count(device, FLUSHES if flushed else WRITES)


def finish_work(directory: Path) -> None:
    """Writing back, and discarding the blocks of deleted files, must not fall into the next run."""
    os.sync()
    device, deadline = device_of(directory), time.monotonic() + DISCARD_SECONDS_MAX
    while device and time.monotonic() < deadline:
        before = count(device, DISCARDS)
        time.sleep(QUIET_SECONDS)
        if (
            count(device, DISCARDS) == before
            and (device / "inflight").read_text().split()[1] == "0"
        ):
            return
