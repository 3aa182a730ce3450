"""Judge a run's measurements against its target, and make the report of them."""

import itertools
from typing import Any

from slimgate.core.base.figures import in_ms
from slimgate.core.base.journal import Journal, Shortcut
from slimgate.core.config.recipe import Target
from slimgate.core.measure.benchmark import Benchmark, Performance
from slimgate.core.measure.evaluation import depends_on_batch
from slimgate.core.measure.frontier import name_candidate
from slimgate.core.measure.latency_profile import LatencyProfile
from slimgate.core.measure.throughput import Throughput
from slimgate.core.models.bundle import Bundle, State, Transformation
from slimgate.core.models.scores import Evaluation
from slimgate.core.reports.advice import advise
from slimgate.core.reports.pick import Pick, what_ships
from slimgate.core.reports.report import CUT, EXPORT, TEACHER, ModelReport, Report
from slimgate.core.reports.wording import describe_requests, missing_levers
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.form import Form

_SLOWER_MACHINE = 1.25
_BATCHED = (
    "In dynamic int8, an answer depends a little on the rest of its batch and on the padding. "
    "The file was scored in batches of {}, as workload.batch_size says."
)
_OF_LATENCY = ("the speed-up", "the latency", "the p95")  # How the sentences of `missed_latency` begin.
_HELD_OUT = ("accuracy", "score", "perplexity", "agreement", "kl")


def missed_latency(target: Target, shipped: Bundle, benchmark: Benchmark) -> list[str]:
    # A model timed against itself gives 1 only up to noise.
    is_teacher = shipped.has_teacher_graph and shipped.precision == "fp32" and not shipped.spec.file_shortcuts
    latency = benchmark.student.latency_ms(benchmark.workload)
    which = "p95 " if benchmark.workload.percentile == 95 else ""
    if target.speedup is not None and (1.0 if is_teacher else benchmark.speedup) < target.speedup:
        return [f"the {which}speed-up is {benchmark.speedup:.3f}×, and the target was {target.speedup:g}×"]
    if target.latency_ms is not None and latency > target.latency_ms:
        return [f"the {which}latency is {latency:.5g} ms, and the target was {target.latency_ms:g}"]
    return []


def build_report(
    target: Target,
    shipped: Bundle,
    precision: PrecisionPlan,
    cut_timing: Benchmark,
    benchmark: Benchmark,
    evaluation: Evaluation,
    journals: dict[str, Journal],
    profile: LatencyProfile | None,
    throughput: Throughput | None,
    pick: Pick | None = None,
) -> Report:
    """Takes the student and its figures. If the `pick` has replaced it, the report is that of the replacement."""
    lineage, replacement = journals, pick.decision.replacement if pick else None
    if replacement:
        shipped, precision = what_ships(shipped, pick), replacement.precision
        benchmark, evaluation = replacement.timing, replacement.evaluation
        lineage = {TEACHER: journals[TEACHER], EXPORT: replacement.export}
    measured = [*(pick.decision.shortcuts if pick else []), *filter(None, [precision.alone])]
    plan, structure = shipped.spec.plan, shipped.structure
    missed = missed_latency(target, shipped, benchmark)
    teacher_ms = benchmark.teacher.latency_ms(benchmark.workload)
    if missed and profile and teacher_ms > _SLOWER_MACHINE * profile.teacher_ms:
        missed[-1] += (
            f" (the machine seems busy: the teacher took {in_ms(teacher_ms)}, against "
            f"{in_ms(profile.teacher_ms)} in the profile; another benchmark.pairs times it again)"
        )

    dropped = {site.name for site in structure.sites if not site.kept(plan)}
    report = Report(
        **_figures(benchmark, evaluation),
        target=target,
        target_met=not missed,
        missed=missed + _missed_perplexity(target, evaluation) + _missed_ends(evaluation),
        precision=shipped.precision,
        graphs=shipped.spec.graphs,
        file_shortcuts=shipped.spec.file_shortcuts,
        requests=describe_requests(shipped),
        float_layers=precision.float_layers,
        wide_layers=precision.wide_layers,
        formats=precision.formats,
        batch_warning=_BATCHED.format(benchmark.workload.batch_size) if depends_on_batch(shipped) else None,
        stages=held_out_by_stage(lineage),
        history=list_transformations(lineage, cut_timing, benchmark),
        throughput=throughput,
        kept={site.name: (0 if site.block in dropped else len(site.kept(plan)), site.size) for site in structure.sites},
        form=shipped.spec.form,
        shortcuts=_with_verdicts_timings(measured, shipped, precision, benchmark),
        missing_levers=missing_levers(shipped),
    )
    advice = advise(report, missed_latency=bool(missed))
    warning = replacement.reason if replacement else lost_to_shortcut(report)
    return with_quality_verdict(report.model_copy(update={"shortcut_warning": warning, "advice": advice}))


def judged_again(report: Report, shipped: Bundle, evaluation: Evaluation, timing: Benchmark | None) -> Report:
    """A stored model's report with its scores on other data and, if it was timed again, that timing."""
    if timing:
        figures, missed = _figures(timing, evaluation), missed_latency(report.target, shipped, timing)
    else:
        figures = _scores(report.teacher, report.student, evaluation)
        missed = [miss for miss in report.missed if miss.startswith(_OF_LATENCY)]
    missed += _missed_perplexity(report.target, evaluation) + _missed_ends(evaluation)
    return with_quality_verdict(report.model_copy(update=figures | {"missed": missed, "advice": None}))


def _figures(benchmark: Benchmark, evaluation: Evaluation) -> dict[str, Any]:
    timed = ("speedup", "speedup_interval", "timing_warning", "precision_speedup", "baseline_precision")
    figures = {key: getattr(benchmark, key) for key in (*timed, "workload", "hardware", "execution")}
    return figures | _scores(benchmark.teacher, benchmark.student, evaluation)


def _scores(teacher: Performance, student: Performance, evaluation: Evaluation) -> dict[str, Any]:
    scored = ("agreement", "kl", "drop", "drop_interval", "further", "kept_on_unlike_text", "blind_spot", "samples")
    return {key: getattr(evaluation, key) for key in (*scored, "chats", "class_losses", "disagreements")} | {
        "metric": evaluation.student.metric,
        "teacher": ModelReport(**dict(teacher) | dict(evaluation.teacher)),
        "student": ModelReport(**dict(student) | dict(evaluation.student)),
    }


def _missed_perplexity(target: Target, evaluation: Evaluation) -> list[str]:
    limit, rise = target.max_perplexity_rise, evaluation.perplexity_rise
    if limit is None or rise <= limit:
        return []
    return [f"the perplexity rose by {rise:.2f}%, and the limit was {limit:g}"]


def _missed_ends(evaluation: Evaluation) -> list[str]:
    """No limit allows these, as one such output takes many times the promised latency."""
    if not evaluation.has_more_endless:
        return []
    return [
        f"{evaluation.student.endless} outputs loop or never end, and {evaluation.teacher.endless} of the teacher's"
    ]


def _with_verdicts_timings(
    shortcuts: list[Shortcut], shipped: Bundle, precision: PrecisionPlan, benchmark: Benchmark
) -> list[Shortcut]:
    """One graph has one speed-up. Where the verdict has timed a candidate's graph, its longer timing counts."""
    is_cut = not shipped.structure.removes_nothing(shipped.spec.plan)
    timed = {
        name_candidate(precision, Form()): benchmark.precision_speedup,
        name_candidate(
            precision, shipped.spec.form, benchmark.student.parameters if is_cut else None
        ): benchmark.speedup,
    }
    by_name = {x.name: x.model_copy(update={"speedup": timed.get(x.name) or x.speedup}) for x in shortcuts}
    return sorted(by_name.values(), key=lambda shortcut: shortcut.speedup)


def missed_targets(
    target: Target, shipped: Bundle, precision: PrecisionPlan, timing: Benchmark, evaluation: Evaluation
) -> list[str]:
    return build_report(target, shipped, precision, timing, timing, evaluation, {}, None, None).missed


def lost_to_shortcut(report: Report) -> str | None:
    fast_enough = min(report.speedup, report.target.speedup or report.speedup)
    if not (report.history and (rivals := [x for x in report.shortcuts if x.speedup >= fast_enough])):
        return None
    best, student = max(rivals, key=lambda x: x.points), report.frontier()[-1]
    if not best.beats(student):
        return None
    return (
        f"A shortcut beats this student: {best.name} runs at {best.speedup:.2f}× and keeps {best.points:.1f} points "
        f"on held-out data, where the student keeps {student.points:.1f} at {report.speedup:.2f}×."
    )


def with_quality_verdict(report: Report) -> Report:
    limit, miss, warning = report.target.max_drop, None, None
    if limit is not None:
        too_much = f"the quality dropped by {report.drop_in_words}, and the limit was {limit:g}"
        miss = too_much if (report.drop or 0) > limit else report.why_unproven(limit)
    if not miss and report.blind_spot:
        warning = f"The quality figures say little: {report.blind_spot}."
    elif not miss and limit is not None and report.drop_interval and report.drop_interval[1] > limit:
        warning = (
            f"{report.samples:,} samples are too few to show that the limit of {limit:g} holds: "
            f"the drop may be as much as {report.drop_interval[1]:.2f} points."
        )
    missed = [*report.missed, miss] if miss else [*report.missed]
    for score in report.further:
        most = limit if score.max_drop is None else score.max_drop
        if most is not None and score.drop > most:
            missed.append(f"{score}, and the limit was {most:g}")
    return report.model_copy(update={"missed": missed, "target_met": not missed, "quality_warning": warning})


def held_out_by_stage(journals: dict[str, Journal]) -> dict[str, dict[str, float]]:
    """Gives the scores after each stage that changed the model, and of the cut both before and after its refit."""
    stages: dict[str, dict[str, float]] = {}
    for stage in journals:
        parts = {"cut": "cut_", "refit": "refit_"} if stage == CUT else {stage: ""}
        stages |= {part: _held_out(journals[stage], prefix) for part, prefix in parts.items()}
    return {stage: figures for stage, figures in stages.items() if figures}


def list_transformations(journals: dict[str, Journal], cut: Benchmark, final: Benchmark) -> list[Transformation]:
    """Between the cut and the export, weights change and the graph does not, so size and latency carry over."""
    teacher_ms, states = final.teacher.median_ms, {}
    # The cut was timed at another moment, so its ratio to the teacher counts.
    ratio = cut.speedup if cut.workload.percentile == 50 else cut.teacher.median_ms / cut.student.median_ms
    between = cut.student.model_copy(update={"median_ms": teacher_ms / ratio})
    quality: dict[str, float] = {}
    for stage in journals:
        figures = _held_out(journals[stage])
        if figures or stage in (TEACHER, EXPORT):
            quality, model = figures or quality, {TEACHER: final.teacher, EXPORT: final.student}.get(stage, between)
            states[stage] = State.model_validate(
                model.model_dump(include={"parameters", "size_bytes", "median_ms"}) | quality
            )
    return [
        Transformation(name=name, before=before, after=after, was_undone=journals[name].summary.get("best_step") == 0)
        for (_, before), (name, after) in itertools.pairwise(states.items())
    ]


def _held_out(journal: Journal, prefix: str = "") -> dict[str, float]:
    return {name: journal.summary[key] for name in _HELD_OUT if (key := f"{prefix}holdout_{name}") in journal.summary}
