"""Score a stored model on data that it has not seen, and tell whether it still does as it did."""

import math
from dataclasses import replace
from typing import NamedTuple

from slimgate.core.config.recipe import Recipe
from slimgate.core.data.copies import unseen_part
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.measure.benchmark import benchmark
from slimgate.core.measure.evaluation import evaluate, measure_divergences
from slimgate.core.measure.reporting_sets import ReportingSets
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.tune import tuned_full
from slimgate.core.pruning.planner import NEGLIGIBLE
from slimgate.core.reports.contest import drop_limit
from slimgate.core.reports.report import Report
from slimgate.core.reports.start import Score
from slimgate.core.reports.verdict import judged_again
from slimgate.core.run.recheck import plan_like

_TOLERATED = 1.25  # Times the earlier divergence, which has noise of its own.
_STANDARD_ERRORS = 2
_FEWEST_NEW, _MOST_NEW = 8, 500  # Both count new training samples.


class Rescored(NamedTuple):
    report: Report
    drift: str | None  # How the model has drifted, if it has.


def rescore(
    model: Bundle,
    report: Report,
    before: Score | None,
    teacher: Bundle,
    data: TrainingData,
    unseen: Split,
    recipe: Recipe,
    sets: ReportingSets | None,
    times_again: bool,
    has_new_teacher: bool = False,
) -> Rescored:
    """`unseen` is the reporting split without the samples that shaped the model.

    `before` is its first score beside this teacher. Without one, no drift can be seen. A teacher that the run
    has trained anew on the new data differs from the last in any case, so then only the labels can show drift.
    """
    workload, timing = recipe.workload, None
    served = (workload.device, workload.runtime, workload.batch_size)
    evaluation = evaluate(teacher, model, unseen, *served, not recipe.data.only_similar_text, sets)
    if times_again:
        # The lengths that are timed may be those of the data.
        spec = model.spec.model_copy(update={"preprocessing": teacher.spec.preprocessing})
        plan = plan_like(model, tuned_full(teacher, workload), workload)
        timed = replace(model, spec=spec)
        timing = benchmark(teacher, timed, plan, workload, recipe.benchmark.pairs)
    new = judged_again(report, model, evaluation, timing)
    if before is None:
        return Rescored(new, None)

    drift = _why_worse(new, before, drop_limit(report.target, recipe.promotion))
    if drift or has_new_teacher:
        return Rescored(new, drift)
    drift = _why_further("on the reporting split", evaluation.kl, evaluation.kl_error, before.kl)
    # A reporting split in a file of its own stays as it is while the training data moves on.
    fresh = unseen_part(data.train, model.seen)
    if not drift and model.seen and len(fresh.samples) >= _FEWEST_NEW:
        kl, error = measure_divergences(teacher, model, fresh.model_copy(update={"most_scored": _MOST_NEW}), *served)
        held_out = report.history[-1].after.kl if report.history else 0.0
        where = f"on the {len(fresh.samples):,} new training samples"
        drift = _why_further(where, kl, error, max(before.kl, held_out))
    return Rescored(new, drift)


def _why_further(where: str, kl: float, error: float | None, before: float) -> str | None:
    if error is None or kl - _STANDARD_ERRORS * error <= _TOLERATED * before + NEGLIGIBLE:
        return None
    return f"{where} it is {kl:.3f} from the teacher in KL, where it was {before:.3f}"


def _why_worse(report: Report, before: Score, limit: float) -> str | None:
    """The data may move away from student and teacher alike, which no drop between the two shows."""
    score = report.student.score
    if score is None or before.student is None or report.metric != before.metric:
        return None
    # Any metric is taken to be as noisy as an accuracy of that height.
    share = min(max(score / 100, 0.0), 1.0)
    noise = 100 * math.sqrt(share * (1 - share) / max(1, report.samples))
    if before.student - score <= limit + _STANDARD_ERRORS * noise:
        return None
    return f"its {report.metric} has fallen from {before.student:.1f} to {score:.1f}"
