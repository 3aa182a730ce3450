"""The verdict of a run, and the figures behind it."""

import itertools
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from slimgate.core.base.hardware import Hardware
from slimgate.core.base.journal import Journal, Shortcut
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Precision, PromotionConfig, Target, Workload
from slimgate.core.measure.benchmark import Benchmark, Performance
from slimgate.core.measure.evaluation import depends_on_batch
from slimgate.core.measure.latency_profile import LatencyProfile
from slimgate.core.measure.throughput import Throughput
from slimgate.core.models.bundle import Bundle, State, Transformation
from slimgate.core.models.scores import Evaluation, FurtherScore, Quality
from slimgate.core.reports.advice import advise
from slimgate.core.reports.contest import Promotion, drop_limit
from slimgate.core.reports.pick import Pick, what_ships
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import Execution
from slimgate.core.structure.form import Form

_SLOWER_MACHINE = 1.25
_BATCHED = (
    "In dynamic int8, an answer depends a little on the rest of its batch and on the padding. "
    "The file was scored in batches of {}, as workload.batch_size says."
)
_HANDFUL = 30
_LEAST_KEPT = 0.5  # On unlike text. With less, the student is nearer to a constant answer than to its teacher.
# Title, field, factor and format.
_FIGURES = (
    ("top-1", "accuracy", 100, "{:.1f}%"),
    ("perplexity", "perplexity", 1, "{:.2f}"),
    ("prefill", "prefill_ms", 1, "{:.3g} ms"),
    ("decoding, one token", "decode_ms", 1, "{:.3g} ms"),
    ("latency, median", "median_ms", 1, "{:.3g} ms"),
    ("latency, p95", "p95_ms", 1, "{:.3g} ms"),
    ("samples per second", "samples_per_second", 1, "{:,.1f}"),
    ("peak memory", "peak_memory_bytes", 1e-6, "{:,.0f} MB"),
    ("file size", "size_bytes", 1e-6, "{:,.1f} MB"),
    ("compressed size", "compressed_bytes", 1e-6, "{:,.1f} MB"),
    ("zeros in the weights", "zeros", 100, "{:.1f}%"),
    ("parameters", "parameters", 1e-6, "{:,.2f} M"),
    ("MACs", "macs", 1e-6, "{:,.1f} M"),
)
TEACHER, CUT, EXPORT = "teacher", "cut", "export"
SEARCH = "search"  # It has curves like the others, but leaves no model.
_HELD_OUT = ("accuracy", "score", "perplexity", "agreement", "kl")


class ModelReport(Performance, Quality):
    pass


class Report(Record):
    format_version: int = 1  # Keys are only ever added, so any version is read.
    target: Target
    target_met: bool
    missed: list[str]
    speedup: float
    speedup_interval: tuple[float, float]
    timing_warning: str | None = None
    precision: Precision
    precision_speedup: float | None
    float_layers: list[str]
    wide_layers: list[str] = []  # Those that keep 8 bits in w4.
    metric: str | None = None  # Of `teacher.score`, `student.score` and `drop`. Reports of the first release have none.
    teacher: ModelReport
    student: ModelReport
    agreement: float
    kl: float
    drop: float | None = None  # Points of the metric that were lost.
    drop_interval: tuple[float, float] | None = None
    further: list[FurtherScore] = []
    kept_on_unlike_text: float | None = None
    blind_spot: str | None = None
    quality_warning: str | None = None
    batch_warning: str | None = None
    shortcut_warning: str | None = None
    advice: str | None = None  # After a miss, what was reachable and the flags that get it.
    samples: int
    stages: dict[str, dict[str, float]] = {}  # Figures on held-out data, after each stage that ran.
    history: list[Transformation] = []
    throughput: Throughput | None = None
    kept: dict[str, tuple[int, int]]
    workload: Workload
    hardware: Hardware
    execution: Execution | None = None
    steps: dict[str, Literal["ran", "cached"]] = Field(default_factory=dict)
    step_seconds: dict[str, float] = Field(default_factory=dict)
    mlflow_run_id: str | None = None
    registered_model: str | None = None
    promotion: Promotion | None = None
    form: Form = Form()
    shortcuts: list[Shortcut] = []  # On held-out data, as `stages` are.

    @property
    def warnings(self) -> list[str]:
        warnings = [self.timing_warning, self.quality_warning, self.shortcut_warning, self.batch_warning]
        if self.collapse:
            warnings.append(f"{self.collapse.capitalize()}. If no such text is served, set data.only_similar_text.")
        return [warning for warning in warnings if warning]

    @property
    def collapse(self) -> str | None:
        if self.kept_on_unlike_text is None or self.kept_on_unlike_text >= _LEAST_KEPT:
            return None
        kept = max(0.0, self.kept_on_unlike_text)
        return f"the student keeps only {kept:.0%} of what the teacher tells apart in text unlike the training text"

    def further_in_words(self) -> list[str]:
        """A line for each figure beside those of the reporting split."""
        lines = [f"{x.metric} {x.where}: {x.student:.1f}, and the teacher has {x.teacher:.1f}" for x in self.further]
        if self.kept_on_unlike_text is not None:
            lines.append(f"on unlike text, {max(0.0, self.kept_on_unlike_text):.0%} of the teacher's variation is kept")
        return lines

    @property
    def held_out_header(self) -> tuple[str, ...]:
        """The held-out split may have another metric than the reporting split."""
        return ("top-1", "agreement", "KL") if self.student.own_score is None else ("score", "agreement", "divergence")

    @property
    def shortcut_header(self) -> tuple[str, ...]:
        return "on held-out data", "speed-up", *self.held_out_header

    def beside_shortcuts(self) -> list[tuple[str, ...]]:
        """Rows under `shortcut_header`. Empty if the run measured no shortcut."""
        if not self.shortcuts:
            return []

        def row(x: Shortcut) -> tuple[str, ...]:
            quality = f"{x.score:.1f}" if x.score is not None else "" if x.accuracy is None else f"{x.accuracy:.1%}"
            return x.name, f"{x.speedup:.2f}×", quality, f"{x.agreement:.1%}", f"{x.kl:.3f}"

        return [row(point) for point in self.frontier()]

    def frontier(self) -> list[Shortcut]:
        """On held-out data: the teacher first, then the untrained candidates, and last the model that ships."""

        def point(name: str, speedup: float, state: State) -> Shortcut:
            return Shortcut(name=name, speedup=speedup, **state.model_dump(include=set(Shortcut.model_fields)))

        teacher, shipped = self.history[0].before, self.history[-1].after
        return [point("teacher", 1, teacher), *self.shortcuts, point("student", self.speedup, shipped)]

    @property
    def quality(self) -> str:
        student = self.student
        if student.perplexity is not None:
            return f"perplexity {student.perplexity:.2f}"
        if student.own_score is not None:
            return f"{self.metric} {student.own_score:.1f}"
        return f"agreement {self.agreement:.1%}" if student.accuracy is None else f"top-1 {student.accuracy:.1%}"

    @property
    def drop_in_words(self) -> str:
        interval = " (95% interval {:.2f} to {:.2f})".format(*self.drop_interval) if self.drop_interval else ""
        return f"{self.drop:.2f} points{interval}"

    def why_unproven(self, limit: float) -> str | None:
        """A check that could hardly have failed has not been passed."""
        too_few = self.samples < _HANDFUL and self.samples * limit < 100  # One sample outweighs the limit.
        why = self.blind_spot or (f"there are only {self.samples} samples" if too_few else None)
        if not why and self.teacher.accuracy is not None and 100 * self.teacher.accuracy <= limit:
            why = f"the teacher's top-1 is only {self.teacher.accuracy:.1%}"
        if not why and (score := self.teacher.own_score) is not None and 0 <= score <= limit:
            why = f"the teacher's {self.metric} is only {score:.1f}"
        return f"the limit of {limit:g} points cannot be checked, as {why}" if why and limit < 100 else None

    def broken_limits(self, config: PromotionConfig) -> list[str]:
        """What bars this model from service."""
        limit = drop_limit(self.target, config)
        if limit == self.target.max_drop:  # Then `missed` has them all.
            return self.missed
        drops = [str(score) for score in self.further if score.max_drop is None and score.drop > limit]
        if self.drop is not None and self.drop > limit:
            drops.insert(0, f"the quality dropped by {self.drop_in_words}")
        return [*self.missed, *(f"{drop}, and promotion.max_drop is {limit:g}" for drop in drops)]


def side_by_side(*models: Record) -> Iterator[tuple[str, ...]]:
    """For each figure that all the models have, its title and their values as text."""
    scores = [model.named_scores if isinstance(model, Quality) else {} for model in models]
    for name in (name for name in scores[0] if all(name in each for each in scores)):
        yield name, *(f"{each[name]:{'.3g' if abs(each[name]) < 10 else '.1f'}}" for each in scores)
    for title, field, factor, form in _FIGURES:
        values = [value for model in models if (value := getattr(model, field, None)) is not None]
        if len(values) == len(models):
            yield title, *(form.format(factor * value) for value in values)


def missed_latency(target: Target, shipped: Bundle, benchmark: Benchmark) -> list[str]:
    # A model timed against itself gives 1 only up to noise.
    is_teacher = shipped.has_teacher_graph and shipped.precision == "fp32"
    latency, which = benchmark.student.latency_ms(benchmark.workload), "p95 " * (benchmark.workload.percentile == 95)
    if target.speedup is not None and (1.0 if is_teacher else benchmark.speedup) < target.speedup:
        return [f"the {which}speed-up is {benchmark.speedup:.3f}×, and the target was {target.speedup:g}×"]
    if target.latency_ms is not None and latency > target.latency_ms:
        return [f"the {which}latency is {latency:.4g} ms, and the target was {target.latency_ms:g}"]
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
        journals = journals | lineage
    measured = [*(pick.decision.shortcuts if pick else []), *filter(None, [precision.alone])]
    shortcuts = sorted({shortcut.name: shortcut for shortcut in measured}.values(), key=lambda x: x.speedup)
    plan, structure = shipped.spec.plan, shipped.structure
    missed = missed_latency(target, shipped, benchmark)
    teacher_ms = benchmark.teacher.latency_ms(benchmark.workload)
    if missed and profile and teacher_ms > _SLOWER_MACHINE * profile.teacher_ms:
        missed[-1] += (
            f" (the machine seems busy: the teacher took {teacher_ms:.3g} ms, against "
            f"{profile.teacher_ms:.3g} in the profile; another benchmark.pairs times it again)"
        )

    if (limit := target.max_perplexity_rise) is not None and evaluation.perplexity_rise > limit:
        missed.append(f"the perplexity rose by {evaluation.perplexity_rise:.2f}%, and the limit was {limit:g}")

    dropped = {site.name for site in structure.sites if not site.kept(plan)}
    report = Report(
        target=target,
        target_met=not missed,
        missed=missed,
        speedup=benchmark.speedup,
        speedup_interval=benchmark.speedup_interval,
        timing_warning=benchmark.timing_warning,
        precision=shipped.precision,
        precision_speedup=benchmark.precision_speedup,
        float_layers=precision.float_layers,
        wide_layers=precision.wide_layers,
        metric=evaluation.student.metric,
        teacher=ModelReport(**dict(benchmark.teacher), **dict(evaluation.teacher)),
        student=ModelReport(**dict(benchmark.student), **dict(evaluation.student)),
        agreement=evaluation.agreement,
        kl=evaluation.kl,
        drop=evaluation.drop,
        drop_interval=evaluation.drop_interval,
        further=evaluation.further,
        kept_on_unlike_text=evaluation.kept_on_unlike_text,
        blind_spot=evaluation.blind_spot,
        batch_warning=_BATCHED.format(benchmark.workload.batch_size) if depends_on_batch(shipped) else None,
        samples=evaluation.samples,
        stages=held_out_by_stage(journals),
        history=list_transformations(lineage, cut_timing, benchmark),
        throughput=throughput,
        kept={site.name: (0 if site.block in dropped else len(site.kept(plan)), site.size) for site in structure.sites},
        workload=benchmark.workload,
        hardware=benchmark.hardware,
        execution=benchmark.execution,
        form=shipped.spec.form,
        shortcuts=shortcuts,
    )
    advice = advise(report, missed_latency=bool(missed_latency(target, shipped, benchmark)))
    warning = replacement.reason if replacement else lost_to_shortcut(report)
    return with_quality_verdict(report.model_copy(update={"shortcut_warning": warning, "advice": advice}))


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
    """For the stages that changed the model, with the cut before and after its refit."""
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
        Transformation(name=name, before=before, after=after)
        for (_, before), (name, after) in itertools.pairwise(states.items())
    ]


def _held_out(journal: Journal, prefix: str = "") -> dict[str, float]:
    return {name: journal.summary[key] for name in _HELD_OUT if (key := f"{prefix}holdout_{name}") in journal.summary}
