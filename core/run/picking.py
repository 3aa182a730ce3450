"""Ship the best model that the run has found, and never end with a miss while holding a pass."""

from pathlib import Path
from typing import Self

from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log
from slimgate.core.base.record import Record
from slimgate.core.config.loops import RefitConfig
from slimgate.core.config.recipe import Exporter, FormConfig, ImportanceConfig, QuantizeConfig, Recipe, Target, Workload
from slimgate.core.config.section import Count
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.measure.benchmark import Benchmark, benchmark
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.measure.frontier import Candidate, Frontier, is_gain
from slimgate.core.measure.latency_profile import LatencyProfile
from slimgate.core.measure.reporting_sets import ReportingSets
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.scores import Evaluation
from slimgate.core.precision.survey import Bench
from slimgate.core.pruning.planner import UNTIMED, Planner
from slimgate.core.pruning.student import GatedStudent
from slimgate.core.reports.pick import Decision, Pick, Replacement
from slimgate.core.reports.verdict import missed_latency, missed_targets
from slimgate.core.run.stages import export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan

_CLEAR_LEAD = 1.0  # This is in points.


class PickSettings(Record):
    """The parts of a recipe that say how a candidate is built and judged."""

    target: Target
    precision: str
    workload: Workload
    quantize: QuantizeConfig
    importance: ImportanceConfig
    refit: RefitConfig
    form: FormConfig
    exporter: Exporter
    stock: bool
    unlike_text: bool
    pairs: Count

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        same = ("target", "precision", "workload", "quantize", "importance", "refit", "exporter")
        return cls(
            **{name: getattr(recipe, name) for name in same},
            form=recipe.resolved_form,
            stock=recipe.pruning.uniform,
            unlike_text=not recipe.data.only_similar_text,
            pairs=recipe.benchmark.pairs,
        )


def pick_best(
    teacher: Bundle,
    student: Bundle,
    data: TrainingData,
    reporting: Split,
    frontier: Frontier,
    gated: GatedStudent,
    profile: LatencyProfile,
    timing: Benchmark,
    evaluation: Evaluation,
    settings: PickSettings,
    sets: ReportingSets | None = None,
    importance_file: Path | None = None,
) -> Pick:
    """The student competes with every untrained candidate that promises to meet the target.

    1. If the student has passed its verdict, only a candidate that is better on held-out data is tried.
    2. If it has missed, each candidate is tried, from the best.
    3. The first that passes the same verdict ships. If none does, the student stays.
    """
    target, workload, precision = settings.target, settings.workload, profile.precision
    bench = Bench(teacher, data, workload, settings.quantize, frontier.full)
    frontier = frontier.with_candidates([bench.measure(teacher.formed(form), precision) for form in gated.rivals])
    frontier = _with_latest_timing(frontier, precision, timing)
    needed = _needed_speedup(target, timing)
    if needed and not student.is_whole:  # A postponed precision that lost to pruning on paper now meets the result.
        for plan in (plan for plan in frontier.postponed if plan.name != precision.name):
            frontier = frontier.with_candidates(bench.measure_precision(plan, needed, needed, target))
    shortcuts = [candidate.as_shortcut() for candidate in frontier.candidates if not candidate.is_teacher]

    rivals = [x for x in _promising(frontier, settings, needed) if not _is_same_file(x, student, precision)]
    missed = missed_targets(target, student, precision, timing, evaluation)
    if rivals and not missed:
        own = bench.judge.score_file(student, workload.runtime, workload.device)
        rivals = [rival for rival in rivals if _is_better(rival, own, timing.speedup, target)]

    for rival in rivals:
        log.info("Trying %s in the student's place.", rival.name)
        planning = (settings.form, settings.importance, UNTIMED, settings.refit, importance_file)
        planner = Planner(teacher, bench.feed, profile, *planning)
        model = bench.calibrated(planner.rebuild(rival.form, rival.plan))
        how = (settings.quantize, workload.device, settings.exporter, settings.stock)
        shipped, export = export_onnx(teacher, model, data, rival.precision, *how)
        # In fp32 the export scores nothing, and an untrained model has no earlier stage that did.
        export = Journal(summary=rival.scores.holdout_figures() | export.summary)
        # The timing comes first, since scoring the reporting split can take many times as long.
        timed = benchmark(teacher, shipped, rival.precision, workload, settings.pairs)
        if failures := missed_latency(target, shipped, timed):
            log.info("That misses: %s.", "; ".join(failures))
            continue
        served = (workload.device, workload.runtime, workload.batch_size)
        scores = evaluate(teacher, shipped, reporting, *served, settings.unlike_text, sets)
        if failures := missed_targets(target, shipped, rival.precision, timed, scores):
            log.info("That misses: %s.", "; ".join(failures))
            continue
        why = f"missed the target: {'; '.join(missed)}" if missed else "was the worse one on held-out data"
        reason = f"The student at {timing.speedup:.2f}× {why}. So what ships is {rival.name}, with no training."
        replacement = Replacement(
            reason=reason, precision=rival.precision, export=export, timing=timed, evaluation=scores
        )
        return Pick(Decision(shortcuts=shortcuts, replacement=replacement), shipped)
    return Pick(Decision(shortcuts=shortcuts))


def _with_latest_timing(frontier: Frontier, precision: PrecisionPlan, timing: Benchmark) -> Frontier:
    """The benchmark has timed the precision alone again. If either timing meets the target, it is worth a verdict."""

    def timed_again(candidate: Candidate) -> Candidate:
        if not (candidate.is_unpruned and candidate.precision.is_like(precision)):
            return candidate
        return candidate.model_copy(update={"speedup": max(candidate.speedup, timing.precision_speedup or 0)})

    return frontier.model_copy(update={"candidates": list(map(timed_again, frontier.candidates))})


def _needed_speedup(target: Target, timing: Benchmark) -> float | None:
    """Gives the target as a speed-up, or None for a quality limit alone."""
    return timing.teacher.latency_ms(timing.workload) / target.latency_ms if target.latency_ms else target.speedup


def _promising(frontier: Frontier, settings: PickSettings, needed: float | None) -> list[Candidate]:
    """Lists the candidates that meet the target by their own measurements, from the best."""
    target = settings.target
    allowed = [x for x in frontier.candidates if settings.precision in ("auto", x.precision.name)]
    inside = [candidate for candidate in allowed if candidate.keeps_limit(target)]
    if needed is None:
        return sorted(inside, key=lambda candidate: -candidate.speedup)
    return sorted((x for x in inside if x.speedup >= needed), key=lambda candidate: candidate.scores.kl)


def _is_same_file(candidate: Candidate, student: Bundle, precision: PrecisionPlan) -> bool:
    return candidate.precision.is_like(precision) and candidate.is_unpruned and student.is_whole


def _is_better(rival: Candidate, student: Evaluation, speedup: float, target: Target) -> bool:
    if not target.limits_latency:
        return is_gain(rival.speedup / speedup)
    # Divergence ranks, since few samples show it well. But a student that has learnt from labels may diverge and gain.
    return rival.scores.kl < student.kl and rival.scores.drop < student.drop + _CLEAR_LEAD
