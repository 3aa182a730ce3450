"""Choose the precision that ships, from what the survey has measured."""

import math

from slimgate.core.base.progress import log
from slimgate.core.config.recipe import QuantizeConfig, Target, Workload
from slimgate.core.data.dataset import TrainingData
from slimgate.core.measure.frontier import Candidate, Frontier, is_gain
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.survey import Bench
from slimgate.core.runtimes.quantize import PrecisionPlan

_DRIFT = 1.2  # Milliseconds drift with a machine's load, and ratios hardly do.
_CLEAR_MARGIN = 1.15  # A brief timing that is so far past the target needs no second one.
_DECODING_MARGIN = 1.3  # That is bound by memory, and moves further with the other work on a machine.
_CLOSE_PAIRS, _CLOSE_MARGIN = 120, 1.007


def choose_precision(
    teacher: Bundle,
    data: TrainingData,
    wanted: str,
    target: Target,
    workload: Workload,
    config: QuantizeConfig,
    frontier: Frontier,
) -> PrecisionPlan:
    """The cheapest way to the target comes first.

    1. If a precision alone meets the target at a negligible loss, that is all there is to do.
    2. Otherwise the precisions that are slow to round are measured too.
    3. The one whose speed is worth most after its damage is taken, and pruning makes up what is still missing.
    """
    if not (frontier.candidates or frontier.postponed):
        return frontier.full
    bench, is_free = Bench(teacher, data, workload, config, frontier.full), wanted == "auto"
    needed = _needed_speedup(bench, target)
    if is_free and needed <= 1:
        log.info("The teacher meets the target as it is, so it stays in fp32.")
        return frontier.full

    price = bench.price if teacher.structure.sites else bench.price_of_smaller_images()

    def is_usable(candidate: Candidate) -> bool:
        return is_gain(candidate.speedup) and (not is_free or candidate.keeps_limit(target))

    def worth(candidate: Candidate) -> float:
        """Gives the speed-up less the price of the damage, in doublings of speed.

        Of a precision that was named, all the speed counts.
        """
        useful = min(candidate.speedup, needed) if is_free else candidate.speedup
        scores = candidate.scores
        # Where no price fits the divergence, the task's own metric must show a loss.
        is_harmless = scores.is_negligible if teacher.spec.task.has_usual_divergence else scores.may_be_negligible
        return math.log2(useful) - (0.0 if is_harmless else scores.kl / price)

    usable = list(filter(is_usable, frontier.candidates))
    last_of_each = {candidate.precision.name: candidate for candidate in frontier.candidates}
    for last in last_of_each.values():
        if is_gain(last.speedup) and not last.keeps_limit(target):
            usable += filter(is_usable, bench.spare_more(last.precision, target))

    for candidate in sorted(usable, key=lambda candidate: candidate.scores.kl):
        if candidate.scores.is_negligible and _surely_reaches(bench, candidate, needed):
            return _chosen(candidate, is_enough=True)

    for plan in frontier.postponed:
        to_beat = 2 ** max([0.0, *map(worth, usable)])
        if to_beat < needed:
            usable += filter(is_usable, bench.measure_precision(plan, needed, to_beat, target))

    best = max(usable, key=lambda candidate: (worth(candidate), -candidate.scores.kl), default=None)
    if best is None or (is_free and worth(best) <= 0):
        log.info("No lower precision pays, so the model stays in fp32.")
        return frontier.full
    return _chosen(best, _surely_reaches(bench, best, needed))


def _needed_speedup(bench: Bench, target: Target) -> float:
    if target.latency_ms is None:
        return target.speedup or math.inf
    return _DRIFT * bench.teacher_ms() / target.latency_ms


def _surely_reaches(bench: Bench, candidate: Candidate, needed: float) -> bool:
    if needed <= 1 or candidate.speedup >= (_DECODING_MARGIN if bench.decodes else _CLEAR_MARGIN) * needed:
        return True
    if candidate.speedup < needed:
        return False
    slowest, _ = bench.time_draft(candidate.precision, _CLOSE_PAIRS).speedup_interval()
    return slowest >= _CLOSE_MARGIN * needed


def _chosen(candidate: Candidate, is_enough: bool) -> PrecisionPlan:
    if is_enough:
        log.info("%s meets the target, so nothing needs pruning.", candidate.name)
    return candidate.precision.model_copy(update={"alone": candidate.as_shortcut(), "is_enough": is_enough})
