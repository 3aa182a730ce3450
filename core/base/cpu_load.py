"""How many cores other processes leave to this one."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from slimgate.core.base.cpu_quota import Quota, tightest_quota

_THREADS = Path("/proc/self/task")
_BUSY_STATES = ("user", "nice", "system", "irq", "softirq")


@dataclass(frozen=True)
class Reading:
    """The operating system's counters at one moment, in seconds. Only the difference of two readings has a meaning."""

    clock: float
    busy: dict[int, float]  # For each core that this process may run on, the work of all processes.
    own: float  # The work of this process.
    waited: float | None  # How long its threads have queued for a core, if the system tells.
    quota: Quota | None = None


def take_reading() -> Reading:
    per_core = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(os.getpid()) if hasattr(os, "sched_getaffinity") else range(len(per_core))
    if max(allowed) >= len(per_core):
        # Some containers list only their own cores, and number those from zero.
        allowed = range(min(len(allowed), len(per_core)))
    busy = {core: sum(getattr(per_core[core], state, 0.0) for state in _BUSY_STATES) for core in allowed}
    return Reading(time.monotonic(), busy, time.process_time(), seconds_waited(), tightest_quota())


def seconds_waited() -> float | None:
    """How long the living threads of this process have queued for a core. Only Linux tells."""
    nanoseconds = []
    for thread in thread_folders():
        with suppress(OSError):  # The thread has just ended.
            nanoseconds.append(int((thread / "schedstat").read_bytes().split()[1]))
    return sum(nanoseconds) / 1e9 if nanoseconds else None


def thread_folders() -> list[Path]:
    return list(_THREADS.glob("*"))


def cores_left_by_others(before: Reading, after: Reading) -> float:
    """The cores that were idle between two readings, and those that this process had itself."""
    worked = sum(after.busy[core] - before.busy[core] for core in after.busy.keys() & before.busy.keys())
    by_others = max(0.0, worked - (after.own - before.own))
    return len(after.busy) - by_others / (after.clock - before.clock)


def cores_left_in_quota(before: Reading, after: Reading) -> float:
    """The other processes of a container draw on the same quota."""
    if after.quota is None:
        return float("inf")
    if before.quota is None or before.quota.used_seconds is None or after.quota.used_seconds is None:
        return after.quota.cores
    by_others = max(0.0, after.quota.used_seconds - before.quota.used_seconds - (after.own - before.own))
    return after.quota.cores - by_others / (after.clock - before.clock)
