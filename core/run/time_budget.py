"""Fit a run into a time budget. Measured speed sets the effort, and the fine-tune takes what time is left."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from slimgate.core.base.errors import InputError, Withheld
from slimgate.core.base.progress import log
from slimgate.core.base.threads import free_share
from slimgate.core.config.recipe import ImportanceConfig, Target, Workload
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.measure.timer import time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.effort import Effort
from slimgate.core.models.feed import Feed, open_reader
from slimgate.core.models.inference import folded_copy, infer
from slimgate.core.pruning.importance import count_samples
from slimgate.core.runtimes.export import export_baseline, export_onnx
from slimgate.core.structure.layers import wide_head

_EFFORTS = (2.0, 1.0, 0.5, 0.25)  # Few, so that a second run most likely finds the first one's steps in the cache.
_SEARCH_SHARE = 0.4  # Of the time that the effort can move. The rest is the fine-tune's.
_PASSES = 50  # What the stages up to the cut cost, in forward passes for each sample that ranks the units.
_READS = 10  # And in images that they decode.
_PLANS, _PAIRS = 30, 900  # What they export and time, at the usual effort.
_LAST_EXPORTS = 20  # In drafts. Two files come from torch.export.
_ROUNDING_PASSES = 6
_AROUND = 30  # Seconds for starting up, measuring memory and publishing.
_UNKNOWN_SPEEDUP = 2


@dataclass(frozen=True)
class Speed:
    """What the teacher takes, in seconds."""

    forward: float  # For one sample in PyTorch.
    export: float
    call: float  # Of the workload.
    scoring: float  # For the whole reporting split.
    reading: float = 0.0  # For one sample, with all workers. Only a GPU waits for that long enough to matter.


def plan_effort(
    teacher: Bundle, data: TrainingData, reporting: Split, workload: Workload, target: Target
) -> TrainingData:
    assert data.clock is not None
    feed = Feed(data, teacher)
    speed, timing = measure_speed(teacher, feed, reporting, workload), Effort.of_timing(teacher, workload)
    share = target.latency_ms / 1000 / speed.call if target.latency_ms else 1 / (target.speedup or _UNKNOWN_SPEEDUP)
    both = 1 + min(1.0, share)
    before = timing.count("auto", _PLANS, 14) * speed.export + timing.count("auto", _PAIRS, 240) * both * speed.call
    after = _AROUND + _LAST_EXPORTS * speed.export + both * (speed.scoring + timing.verdict_pairs("auto") * speed.call)
    if wide_head(teacher.model):  # It may be rounded block by block, when its precision is chosen and when it ships.
        rounding = _ROUNDING_PASSES * feed.effort.count("auto", usual=128, least=32) * speed.forward
        before, after = before + rounding, after + rounding
    free = data.clock.left - before - after
    if free < 0 and (data.clock.budget - free) * free_share() <= data.clock.budget:
        raise Withheld(
            f"Other work leaves this run {free_share():.0%} of its cores, which is too little for its time budget."
        )
    if free < 0:
        raise InputError(
            f"The time budget is {data.clock.budget / 60:.3g} min, and on this machine the run needs about "
            f"{(data.clock.budget - free) / 60:.1f} without any training. Give it more, or a smaller reporting split."
        )

    def search_seconds(effort: float) -> float:
        samples = count_samples(replace(feed.effort, factor=effort), ImportanceConfig())
        return samples * (_PASSES * speed.forward + _READS * speed.reading)

    effort = next((x for x in _EFFORTS if search_seconds(x) <= _SEARCH_SHARE * free), _EFFORTS[-1])
    log.info("The budget allows an effort of %g, and keeps %.1f min for the stages after training.", effort, after / 60)
    return data.model_copy(update={"effort": effort, "clock": data.clock.model_copy(update={"reserved": after})})


def measure_speed(teacher: Bundle, feed: Feed, reporting: Split, workload: Workload) -> Speed:
    model, inputs = folded_copy(teacher, feed.device), feed.batch("speed", 0, feed.effort.batch_size).inputs
    baseline = export_baseline(teacher, workload.runtime)
    predictor = open_predictor(baseline, workload.runtime, workload.device)
    batches = open_reader(reporting, teacher.spec, torch.device("cpu")).batches(reporting.most_scored, workload.device)
    # Texts are sorted by length, so the middle batch is the typical one.
    middle = batches.groups[len(batches) // 2]
    scored, reading = batches.reader.collate(middle).inputs, _seconds(lambda: batches.reader.collate(middle), calls=1)
    return Speed(
        forward=_seconds(lambda: infer(model, inputs, feed).rows.cpu()) / inputs.samples,
        export=_seconds(lambda: export_onnx(teacher), calls=1),
        call=float(time_against(baseline, baseline, workload, 4).baseline.mean()) / 1000,
        scoring=(_seconds(lambda: predictor(scored)) + reading / max(1, batches.workers)) * len(batches),
        reading=reading / len(middle) / max(1, feed.workers) if feed.device.type == "cuda" else 0.0,
    )


def _seconds(work: Callable[[], object], calls: int = 2) -> float:
    """Of the last call. Those before it warm up."""
    for _ in range(calls):
        start = time.perf_counter()
        work()
    return time.perf_counter() - start
