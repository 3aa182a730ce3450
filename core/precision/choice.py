"""Choose the precision that ships by measuring its speed and its damage, and export in it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import QuantizeConfig, Target, Workload
from slimgate.core.data.batch import Inputs
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.timing import time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.effort import Effort
from slimgate.core.models.feed import Feed
from slimgate.core.precision.rounding import correct_biases, rank_sensitivity
from slimgate.core.runtimes.export import check_parity, export_baseline, export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime

_LEAST_GAIN = 1.05  # Less could be noise.
_CLEAR_MARGIN = 1.2
_TIMED_PAIRS = 30
_NEGLIGIBLE = 0.2  # Of a doubling. So little damage is not worth a search for sensitive layers.


def ship(bundle: Bundle, plan: PrecisionPlan, feed: Feed, config: QuantizeConfig) -> Bundle:
    """The bundle with the ONNX file that is to be served."""
    source, calibration = bundle, []
    if plan.name == "int8":
        calibration = calibration_inputs(feed, config)
        source = correct_biases(bundle, plan, calibration, feed)
    exported = export_onnx(source)
    check_parity(exported, feed.batch("parity", 0, 3).inputs)
    return replace(find_runtime(plan.runtime).export(exported, plan, calibration), model=bundle.model)


def calibration_inputs(feed: Feed, config: QuantizeConfig) -> list[Inputs]:
    return list(feed.inputs("calibration", feed.effort.count(config.samples, usual=128, least=16)))


def choose_precision(
    teacher: Bundle,
    feed: Feed,
    wanted: str,
    target: Target,
    workload: Workload,
    config: QuantizeConfig,
    static: bool = False,
) -> PrecisionPlan:
    """The candidate whose speed is worth most after its damage, at the rate that pruning would charge for it."""
    full = PrecisionPlan(name="fp32", runtime=workload.runtime)
    lower, free = workload.precisions[-1], wanted == "auto"
    if wanted == "fp32" or lower == "fp32":
        return full

    baseline = export_baseline(teacher, workload.runtime)
    needed = _needed_speedup(baseline, target, workload) if free else math.inf
    if needed <= 1:
        log.info("The teacher meets the target as it is, so it stays in fp32.")
        return full

    judge, pairs = Judge(teacher, feed), Effort.of_timing(teacher, workload).count("auto", _TIMED_PAIRS, least=8)
    all_or_none = find_runtime(workload.runtime).runs_module  # A module is cast as a whole.
    best, best_worth = full, 0.0 if free else -math.inf
    for plan in _candidates(teacher, PrecisionPlan(name=lower, runtime=workload.runtime, static=static), feed):
        candidate = ship(teacher, plan, feed, config)
        speedup = time_against(baseline, candidate, workload, pairs).speedup
        damage = judge.score_file(candidate, workload.runtime, workload.device)
        spared = f" with {len(plan.float_layers)} layers in float" if plan.float_layers else ""
        log.info("%s%s runs at %.2f× and is %.3f from the teacher in KL.", lower, spared, speedup, damage.kl)
        if speedup < _LEAST_GAIN:
            break
        gain, loss = math.log2(min(speedup, needed)), damage.kl / config.kl_per_doubling
        allowed = not free or target.max_drop is None or damage.drop <= target.max_drop
        if allowed and gain - loss > best_worth:
            best, best_worth = plan, gain - loss
        # Sparing more layers only costs speed, so later candidates cannot gain more than this one.
        if gain <= best_worth or all_or_none or (allowed and loss < _NEGLIGIBLE):
            break

    if best == full:
        if not free:
            raise InputError(f"{lower} runs at {speedup:.2f}×, which is no gain. Use --precision fp32 or auto.")
        log.info("That does not pay, so the model stays in fp32.")
    return best


def _candidates(teacher: Bundle, plan: PrecisionPlan, feed: Feed) -> Iterator[PrecisionPlan]:
    """Every layer rounded, and then the most sensitive 1, 2, 4… spared."""
    yield plan
    ranked, count = rank_sensitivity(teacher, plan.name, feed), 1
    while count < len(ranked):
        yield plan.model_copy(update={"float_layers": ranked[:count]})
        count *= 2


def _needed_speedup(baseline: Bundle, target: Target, workload: Workload) -> float:
    if target.latency_ms is None:
        return target.speedup or math.inf
    teacher_ms = np.median(time_against(baseline, baseline, workload, _TIMED_PAIRS).baseline)
    return float(_CLEAR_MARGIN * teacher_ms / target.latency_ms)
