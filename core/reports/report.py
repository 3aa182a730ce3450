"""The verdict of a run, and the figures behind it."""

from collections.abc import Callable, Iterator
from typing import Literal

from pydantic import Field

from slimgate.core.base.figures import in_ms
from slimgate.core.base.hardware import Hardware
from slimgate.core.base.journal import Shortcut
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Precision, PromotionConfig, Target, Workload
from slimgate.core.measure.benchmark import Performance
from slimgate.core.measure.frontier import name_candidate
from slimgate.core.measure.throughput import Throughput
from slimgate.core.models.bundle import Origin, State, Transformation
from slimgate.core.models.scores import ChatScores, ClassLoss, Disagreement, FurtherScore, Quality
from slimgate.core.reports.contest import Promotion, drop_limit
from slimgate.core.reports.start import Start
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import Execution
from slimgate.core.structure.form import FileShortcuts, Form

_HANDFUL = 30
# This share must be kept on unlike text. With less, the student is nearer to a constant answer than to its teacher.
_LEAST_KEPT = 0.5
# Each has a title, a field, a factor and the function that writes it.
_FIGURES: tuple[tuple[str, str, float, Callable[[float], str]], ...] = (
    ("top-1", "accuracy", 100, "{:.1f}%".format),
    ("perplexity", "perplexity", 1, "{:.2f}".format),
    ("recall of rare words", "recall", 100, "{:.1f}%".format),
    ("outputs that loop or never end", "endless", 1, "{}".format),
    ("prefill", "prefill_ms", 1, in_ms),
    ("decoding, one token", "decode_ms", 1, in_ms),
    ("latency, median", "median_ms", 1, in_ms),
    ("latency, p95", "p95_ms", 1, in_ms),
    ("samples per second", "samples_per_second", 1, "{:,.1f}".format),
    ("peak memory", "peak_memory_bytes", 1e-6, "{:,.0f} MB".format),
    ("file size", "size_bytes", 1e-6, "{:,.1f} MB".format),
    ("compressed size", "compressed_bytes", 1e-6, "{:,.1f} MB".format),
    ("zeros in the weights", "zeros", 100, "{:.1f}%".format),
    ("parameters", "parameters", 1e-6, "{:,.2f} M".format),
    ("MACs", "macs", 1e-6, "{:,.1f} M".format),
)
TEACHER, CUT, EXPORT = "teacher", "cut", "export"
SEARCH = "search"  # It has curves like the others, but leaves no model.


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
    baseline_precision: Precision = Field(default="fp32", exclude_if=lambda precision: precision == "fp32")
    # Of a model that writes text: the precision of each graph, the work that they leave out, and what was timed.
    graphs: dict[Literal["encoder", "model"], Precision] = Field(default={}, exclude_if=lambda graphs: not graphs)
    file_shortcuts: FileShortcuts = Field(default=FileShortcuts(), exclude_if=lambda shortcuts: not shortcuts)
    requests: str | None = Field(default=None, exclude_if=lambda requests: requests is None)
    precision_speedup: float | None
    float_layers: list[str]
    wide_layers: list[str] = []  # These keep 8 bits in w4.
    # The format of each of the other layers, unless that is the runtime's usual one in 4 bits.
    formats: dict[str, str] = Field(default={}, exclude_if=lambda formats: not formats)
    # This names the metric of `teacher.score`, `student.score` and `drop`. Reports of the first release have none.
    metric: str | None = None
    teacher: ModelReport
    student: ModelReport
    agreement: float
    kl: float
    drop: float | None = None  # Points of the metric that were lost.
    drop_interval: tuple[float, float] | None = None
    further: list[FurtherScore] = []
    kept_on_unlike_text: float | None = None
    chats: ChatScores | None = Field(default=None, exclude_if=lambda chats: chats is None)
    blind_spot: str | None = None
    quality_warning: str | None = None
    batch_warning: str | None = None
    shortcut_warning: str | None = None
    advice: str | None = None  # After a miss, this says what was reachable and which flags get it.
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
    class_losses: list[ClassLoss] | None = None
    disagreements: list[Disagreement] = []
    missing_levers: str | None = None
    origin: Origin | None = None
    start: Start | None = None
    next_step: str | None = None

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
        if self.chats:
            lines.append(str(self.chats))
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
        """Lists the teacher, the untrained candidates and the model that ships, all scored on held-out data."""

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
    def precision_alone(self) -> str:
        """The name of the model that `precision_speedup` is of."""
        encoder = None if self.graphs.get("encoder") == self.precision else self.graphs.get("encoder")
        plan = PrecisionPlan(
            name=self.precision, float_layers=self.float_layers, encoder=encoder, shortcuts=self.file_shortcuts
        )
        return name_candidate(plan, Form())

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
    for title, field, factor, write in _FIGURES:
        values = [value for model in models if (value := getattr(model, field, None)) is not None]
        if len(values) == len(models):
            yield title, *(write(factor * value) for value in values)
