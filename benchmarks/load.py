"""Does a verdict hold while other processes use the machine?"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import Setting
from benchmarks.page import Lines
from benchmarks.results import LOAD
from slimgate.core import Withheld
from slimgate.core.config.options import PlainConfig
from slimgate.core.config.recipe import Workload
from slimgate.core.measure.timer import export_for_timing, time_against
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.limits import Limits
from slimgate.core.toolbox.plain import plan_by_ratio

SPIN = "while True: pass"
_STREAM = "import numpy\nx = numpy.ones(30_000_000)\nwhile True: x += 1"
_BURSTS = """import random, time
while True:
    end = time.time() + random.uniform(0.02, 0.5)
    while time.time() < end: pass
    time.sleep(random.uniform(0.02, 0.5))"""
_PRODUCTS = "import numpy\nx = numpy.ones((1000, 1000), 'f')\nwhile True: x @ x"
_IMAGE_SIZE = 112  # The student's calls then last about one time slice of the scheduler, which is the hard case.
_PAIRS = 120  # Half of a real verdict's, so noise weighs more.


@contextmanager
def beside(count: int, code: str) -> Iterator[None]:
    with ExitStack() as running:
        for _ in range(count):
            running.callback(running.enter_context(subprocess.Popen([sys.executable, "-c", code])).kill)
        time.sleep(1)
        yield


@contextmanager
def _quota(cores: float) -> Iterator[None]:
    """Limits the CPU as a pod's limit does. It needs root, and the CPU controller of cgroup v1."""
    root = Path("/sys/fs/cgroup/cpu")
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    home = root / next(line.split(":")[2] for line in lines if "cpu" in line.split(":")[1].split(",")).lstrip("/")
    group = home / f"slimgate-{os.getpid()}"
    group.mkdir()
    try:
        (group / "cpu.cfs_quota_us").write_text(str(int(cores * 100_000)))
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (home / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()


_LOADS = {
    "four spinning processes": partial(beside, 4, SPIN),
    "three that stream memory": partial(beside, 3, _STREAM),
    "three in bursts": partial(beside, 3, _BURSTS),
    "two that multiply matrices": partial(beside, 2, _PRODUCTS),
    "a quota of half a core": partial(_quota, 0.5),
}


def verdicts_under_load(data: Path) -> list[dict[str, Any]]:
    setting = Setting(data, settings={"workload.image_size": _IMAGE_SIZE})
    teacher, baseline, rows = setting.teacher, export_baseline(setting.teacher), []
    plan = plan_by_ratio(teacher, Limits(teacher.structure, setting.recipe.pruning), PlainConfig(ratio=0.3))
    for precision, model in {"fp32": teacher.pruned(plan), "int8": teacher}.items():
        student = export_for_timing(model, PrecisionPlan(name=precision))
        for threads in (1, 2):
            verdict = partial(time_against, baseline, student, Workload(threads=threads), _PAIRS)
            idle = verdict().speedup
            for name, load in _LOADS.items():
                with load():
                    try:
                        speedup = verdict().speedup
                    except Withheld:
                        speedup = None
                rows.append({"load": name, "student": precision, "threads": threads, "idle": idle, "speedup": speedup})
                print(rows[-1], flush=True)
    return rows


def tabulate_verdicts(data: Path) -> Lines:
    try:
        with _quota(1):
            pass
    except (OSError, StopIteration) as error:
        raise SystemExit(f"This row needs root, and the CPU controller of cgroup v1: {error!r}") from error
    for verdict in verdicts_under_load(data):
        idle, speedup = verdict.pop("idle"), verdict.pop("speedup")
        given, excess = (f"{speedup:.2f}×", f"{speedup / idle - 1:+.1%}") if speedup else ("too busy", "")
        yield LOAD, verdict | {"idle": f"{idle:.2f}×", "under load": given, "over idle": excess}
