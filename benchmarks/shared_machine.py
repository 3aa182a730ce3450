"""How long does a run take while another process keeps one of its two cores busy?"""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from benchmarks.load import SPIN, beside
from benchmarks.page import Lines
from slimgate.core import compress
from slimgate.core.base import threads
from slimgate.core.config.settings import flatten
from slimgate.pipelines import load_recipe

_TITLE = "A shared machine"
# The quickstart with fewer steps, so that six runs fit into a few minutes.
SHORTER = {"train_teacher.steps": 150, "search.steps": 30, "finetune.steps": 120, "profile.plans": 10}
_TRAINING = ("train_teacher", "kd_finetune")


class Case(NamedTuple):
    title: str
    cores: int
    is_busy: bool = False
    follows: bool = True


_FIXED = Case("idle, with a fixed number of threads", cores=2, follows=False)
_IDLE = Case("idle", cores=2)
_ALONE = Case("confined to one core", cores=1)
_BUSY = Case("one of two cores kept busy", cores=2, is_busy=True)
_BASELINES = {_IDLE: _FIXED, _BUSY: _ALONE}
# The two idle cases differ little, so each runs twice, in an order that cancels a drift of the machine.
_ORDER = (_FIXED, _IDLE, _IDLE, _FIXED, _ALONE, _BUSY)


def measure_sharing(_data: Path) -> Lines:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("This row needs two cores.")
    os.environ.pop("OMP_NUM_THREADS", None)
    timed: dict[Case, list[tuple[float, float]]] = {case: [] for case in _ORDER}
    for case in _ORDER:
        neighbour = f"import os\nos.sched_setaffinity(0, [{cores[1]}])\n{SPIN}"
        # The new process inherits its cores, so PyTorch starts as it would on a machine of that size.
        os.sched_setaffinity(0, cores[: case.cores])
        with beside(int(case.is_busy), neighbour), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            timed[case].append(pool.submit(_run, case.follows, SHORTER).result())
        print(case.title, timed[case][-1], flush=True)

    means = {case: [statistics.mean(seconds) for seconds in zip(*runs, strict=True)] for case, runs in timed.items()}
    for case, (whole, training) in means.items():
        line = {"machine": case.title, "whole run": f"{whole:.1f} s", "training": f"{training:.1f} s"}
        if baseline := _BASELINES.get(case):
            line["whole run, over the line above"] = f"{whole / means[baseline][0]:.2f}×"
            line["training, over the line above"] = f"{training / means[baseline][1]:.2f}×"
        yield _TITLE, line


def _run(follows: bool, changes: dict[str, int]) -> tuple[float, float]:
    """The seconds of the whole run, and of the two stages whose number of steps is fixed."""
    if not follows:
        threads._Watcher.watching = lambda _: nullcontext()
    recipe = load_recipe("quickstart", changes)
    settings = flatten(recipe.model_dump(exclude_defaults=True, exclude={"tracking"}))
    start = time.perf_counter()
    report = compress(recipe.model.id, recipe.data.path, settings=settings).report
    return time.perf_counter() - start, sum(report.step_seconds[stage] for stage in _TRAINING)
