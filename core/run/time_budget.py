"""Fit a run before its deadline. Measured speed sets the effort, and the fine-tune may take what time is left."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from slimgate.core.base.clock import Clock
from slimgate.core.base.errors import InputError, Withheld
from slimgate.core.base.progress import log
from slimgate.core.base.threads import follow_now, free_share
from slimgate.core.config.recipe import ImportanceConfig, QuantizeConfig, Target, Workload
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.feeding.effort import Effort
from slimgate.core.feeding.feed import Feed, open_reader
from slimgate.core.feeding.inference import folded_copy, infer
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.measure.timer import spread_seconds, time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.shipping import count_rounding_samples
from slimgate.core.pruning.importance import count_samples
from slimgate.core.runtimes.export import export_baseline, export_onnx
from slimgate.core.runtimes.gguf.writing import write_gguf
from slimgate.core.runtimes.quantize import PrecisionPlan

# They are few, and none is above the usual, so that a longer budget most often finds a shorter one's work in the cache.
_EFFORTS = (1.0, 0.25)
_SEARCH_SHARE = 0.7  # Of the time that the effort can move. The rest is the fine-tune's.
_PASSES = 50  # What the stages up to the cut cost, in forward passes for each sample that ranks the units.
_READS = 10  # This counts the images that they decode.
_PLANS, _PAIRS = 30, 900  # What they export and time, at the usual effort.
_LAST_EXPORTS = 20  # This is counted in draft exports. Two files come from torch.export.
_ROUNDING_PASSES = 6
_AROUND = 30  # Seconds for starting up, measuring memory and publishing.
_UNKNOWN_SPEEDUP = 2


@dataclass(frozen=True)
class Speed:
    """What the teacher takes, in seconds."""

    forward: float  # PyTorch takes so long for one sample.
    export: float
    call: float  # One call of the workload takes so long.
    scoring: float  # The whole reporting split takes so long.
    reading: float = 0.0  # One sample takes so long, with all workers. Only a GPU waits for that long enough to matter.
    spread: float = 0.0  # The least that the verdict's timing takes.


def plan_effort(
    teacher: Bundle,
    data: TrainingData,
    reporting: Split,
    workload: Workload,
    target: Target,
    precision: PrecisionPlan,
    allows_shortcuts: bool = True,
) -> tuple[TrainingData, PrecisionPlan]:
    """Decide how much of the search fits before the deadline, once the precision is chosen.

    1. The verdict must fit, or the budget is refused.
    2. The search gets the usual effort if that leaves time to train, and otherwise less.
    3. If no search fits, the run ships the best shortcut that needs none. One that asks for a ratio or for zeros
       has no shortcut, and is refused.
    """
    clock = data.clock
    assert clock is not None
    feed = Feed(data, teacher)
    speed, timing = measure_speed(teacher, feed, reporting, workload), Effort.of_timing(teacher, workload)
    share = target.latency_ms / 1000 / speed.call if target.latency_ms else 1 / (target.speedup or _UNKNOWN_SPEEDUP)
    both_models = 1 + min(1.0, share)
    verdict = both_models * (speed.scoring + timing.verdict_pairs("auto") * speed.call)
    verdict += speed.spread
    _check_verdict_fits(clock, verdict)

    closing = _AROUND + _LAST_EXPORTS * speed.export + verdict
    if precision.packs:  # Its weights are rounded block by block once more, when the student ships.
        closing += _ROUNDING_PASSES * count_rounding_samples(teacher, precision, feed, QuantizeConfig()) * speed.forward
    data = data.model_copy(update={"clock": clock.model_copy(update={"reserved": closing})})
    if precision.is_enough and allows_shortcuts:
        return data, precision

    exports = timing.count("auto", _PLANS, 14) * speed.export
    timings = timing.count("auto", _PAIRS, 240) * both_models * speed.call + 2 * speed.spread
    free = clock.left - exports - timings - closing

    def search_seconds(effort: float) -> float:
        samples = count_samples(replace(feed.effort, factor=effort), ImportanceConfig())
        return samples * (_PASSES * speed.forward + _READS * speed.reading)

    if free < search_seconds(_EFFORTS[-1]):
        minutes = math.ceil((clock.budget - free + search_seconds(_EFFORTS[-1])) / 60)
        too_short = f"Pruning needs a time budget of about {minutes} min here"
        if not allows_shortcuts:
            raise InputError(f"{too_short}. Give it that, or leave out plain.ratio and sparsity.zeros.")
        log.warning("%s, so only shortcuts are tried.", too_short)
        return data.model_copy(update={"shortcuts_only": True}), precision.model_copy(update={"is_enough": True})
    effort = next((x for x in _EFFORTS if search_seconds(x) <= _SEARCH_SHARE * free), _EFFORTS[-1])
    log.info(
        "The budget allows an effort of %g, and keeps %.1f min for the stages after training.", effort, closing / 60
    )
    return data.model_copy(update={"effort": effort}), precision


def _check_verdict_fits(clock: Clock, verdict_seconds: float) -> None:
    if verdict_seconds <= clock.left:
        return
    needed = clock.budget - clock.left + verdict_seconds
    if needed * free_share() <= clock.budget:
        raise Withheld(
            f"Other work leaves this run {free_share():.0%} of its cores, which is too little for its time budget."
        )
    raise InputError(
        f"The time budget is {clock.budget / 60:.3g} min, and on this machine even an unpruned model needs over "
        f"{needed / 60:.1f} to be scored and timed. Give it more, or a smaller reporting split."
    )


def measure_speed(teacher: Bundle, feed: Feed, reporting: Split, workload: Workload) -> Speed:
    model, inputs = folded_copy(teacher, feed.device), feed.batch("speed", 0, feed.effort.batch_size).inputs
    baseline = export_baseline(teacher, workload.runtime)
    forward = _seconds(lambda: infer(model, inputs, feed).values.cpu()) / inputs.samples
    export = _seconds(lambda: write_gguf(teacher, "fp32", {}) if baseline.gguf else export_onnx(teacher), calls=1)
    call = float(time_against(baseline, baseline, workload, 4).baseline.mean()) / 1000
    if feed.task.writes_text:  # Each sample is a request, and all cores score side by side.
        samples = min(len(reporting.samples), reporting.most_scored or len(reporting.samples))
        return Speed(forward, export, call, scoring=samples * call * workload.threads / follow_now())

    predictor = open_predictor(baseline, workload.runtime, workload.device)
    batches = open_reader(reporting, teacher.spec, torch.device("cpu")).batches(reporting.most_scored, workload.device)
    # Texts are sorted by length, so the middle batch is the typical one.
    middle = batches.groups[len(batches) // 2]
    scored, reading = batches.reader.collate(middle).inputs, _seconds(lambda: batches.reader.collate(middle), calls=1)
    return Speed(
        forward,
        export,
        call,
        scoring=(_seconds(lambda: predictor(scored)) + reading / max(1, batches.workers)) * len(batches),
        reading=reading / len(middle) / max(1, feed.workers) if feed.device.type == "cuda" else 0.0,
        spread=spread_seconds(baseline, workload, pairs=0, is_verdict=True),
    )


def _seconds(work: Callable[[], object], calls: int = 2) -> float:
    """Times the last of the calls. Those before it warm up."""
    for _ in range(calls):
        start = time.perf_counter()
        work()
    return time.perf_counter() - start
