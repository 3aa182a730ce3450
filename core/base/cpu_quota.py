"""The CPU quotas of this process's control groups, as containers and systemd set them. Only Linux has them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Quota(NamedTuple):
    cores: float
    used_seconds: float | None  # All processes of the group count, if the group keeps this figure.


def tightest_quota() -> Quota | None:
    """A group's quota also binds the groups below it, so the smallest on the way to the root is the one that holds."""
    quotas = [quota for folder in _group_folders() if (quota := _read_quota(folder))]
    return min(quotas, key=lambda quota: quota.cores, default=None)


def _group_folders() -> Iterator[Path]:
    """Inside a container some of these do not exist, as its own group is mounted at the root."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "":
            mount = _ROOT  # Version 2 has one tree for all controllers.
        elif "cpu" in controllers.split(","):
            mount = _ROOT / "cpu"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield mount / folder


def _read_quota(folder: Path) -> Quota | None:
    allowed, _, period = _read(folder / "cpu.max").partition(" ")
    if allowed.isdecimal():
        counters = dict(line.split() for line in _read(folder / "cpu.stat").splitlines())
        microseconds = counters.get("usage_usec")
        return Quota(int(allowed) / int(period), int(microseconds) / 1e6 if microseconds else None)

    # Version 1 has other files for the same figures.
    allowed, period = _read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")
    if allowed.isdecimal() and period.isdecimal():
        nanoseconds = _read(folder / "cpuacct.usage")
        return Quota(int(allowed) / int(period), int(nanoseconds) / 1e9 if nanoseconds else None)
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
