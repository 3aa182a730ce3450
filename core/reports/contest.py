"""Measure a challenger against the champion, on the same samples in the same minutes, and say when it wins."""

from typing import Literal

import torch

from slimgate.core.base.progress import track
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import PromotionConfig, Target, Workload
from slimgate.core.config.section import Count
from slimgate.core.data.dataset import Split
from slimgate.core.data.photo_rules import PhotoRules
from slimgate.core.feeding.effort import Effort
from slimgate.core.feeding.feed import open_reader
from slimgate.core.measure.evaluation import open_predictor, read_as_served
from slimgate.core.measure.timer import time_against
from slimgate.core.measure.written_texts import compare_texts
from slimgate.core.models.bundle import Bundle, ModelSpec, Stored
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.serving.whole_samples import class_names
from slimgate.core.tasks.plugin import Outputs

_LENIENT_DROP = 5.0
# None of them changes how a model is called. The contest times and scores both models at the challenger's lengths.
_LENGTHS = {"lengths": None, "max_length": None, "refused_beyond": None, "languages": None}

Decision = Literal["promoted", "kept", "pending", "rejected", "incomparable", "off"]


class Contest(Record):
    """A challenger against the champion, measured together."""

    measure: Literal["top-1", "agreement", "perplexity"] | str
    gain: float  # This is in points, or in percent of perplexity. Above zero, the challenger is better.
    p_value: float  # The chance of so large a gain between two equal models.
    speedup: float
    speedup_interval: tuple[float, float]

    def __str__(self) -> str:
        unit = "%" if self.measure == "perplexity" else " points"
        quality = f"{abs(self.gain):.2f}{unit} {'better' if self.gain > 0 else 'worse'}" if self.gain else "the same"
        chance = f" (p = {self.p_value:.2g})" if self.gain > 0 else ""
        return f"{self.measure} is {quality}{chance}, at {self.speedup:.2f}× its speed"


class Promotion(Record):
    decision: Decision
    reason: str
    champion: int | None  # The version in service afterwards.
    contest: Contest | None = None


def drop_limit(target: Target, config: PromotionConfig) -> float:
    """A run with no quality limit of its own gets a lenient one."""
    if config.max_drop != "auto":
        return config.max_drop
    return _LENIENT_DROP if target.max_drop is None else target.max_drop


def wins(contest: Contest, target: Target, config: PromotionConfig) -> bool:
    """By a clear gain in what is preferred, or by a clear gain in the other with no loss in what is preferred."""
    better = contest.gain > 0 and contest.p_value <= config.significance
    faster = contest.speedup_interval[0] > config.min_speedup
    if config.prefer == "quality" or (config.prefer == "auto" and target.limits_latency):
        return better or (faster and contest.gain >= 0)
    # The run's own limit is against its teacher, which may itself have become worse.
    return (faster and contest.gain >= -drop_limit(target, config)) or (better and contest.speedup >= 1)


def why_incomparable(champion: ModelSpec, served_on: Workload, challenger: ModelSpec, workload: Workload) -> str | None:
    """What would change for the champion's callers."""
    if champion.architecture.task != challenger.architecture.task:
        return f"does {champion.architecture.task}"
    if champion.architecture.has_one_logit != challenger.architecture.has_one_logit:
        return "gives another number of logits"
    if class_names(champion.labels) != class_names(challenger.labels):
        differing = sorted(set(champion.labels) ^ set(challenger.labels))
        return (
            f"has other labels (not in both: {', '.join(differing[:5])})"
            if differing
            else "orders its labels otherwise"
        )
    if served_on != workload:
        return f"is for another workload ({served_on})"
    if _for_callers(champion) != _for_callers(challenger):
        return "has other preprocessing or another tokenizer"
    return None


def _for_callers(spec: ModelSpec) -> dict[str, object]:
    """The preprocessing, without what only says which requests were typical of its data."""
    has_typical_frame = isinstance(spec.preprocessing, PhotoRules) and spec.preprocessing.size_varies
    return dict(spec.preprocessing) | _LENGTHS | ({"height": None, "width": None} if has_typical_frame else {})


def hold_contest(
    champion: Bundle | Stored,
    challenger: Bundle | Stored,
    teacher: Bundle,
    split: Split,
    workload: Workload,
    pairs: Count,
) -> Contest:
    affordable = Effort.of_timing(teacher, workload).verdict_pairs(pairs)
    timing = time_against(champion, challenger, workload, affordable, is_verdict=True)
    if teacher.spec.task.writes_text:
        measure, gain, p_value = compare_texts(champion, challenger, teacher, split)
    else:
        measure, gain, p_value = _compare_outputs(champion, challenger, teacher, split, workload)
    return Contest(
        measure=measure, gain=gain, p_value=p_value, speedup=timing.speedup, speedup_interval=timing.speedup_interval()
    )


def _compare_outputs(
    champion: Bundle | Stored, challenger: Bundle | Stored, teacher: Bundle, split: Split, workload: Workload
) -> tuple[str, float, float]:
    models, reader = (champion, challenger), open_reader(split, challenger.spec, torch.device("cpu"))
    old, new = (open_predictor(model, workload.runtime, workload.device, workload.batch_size) for model in models)
    read_as_served(reader, workload.batch_size, *models)
    judge = export_baseline(teacher, workload.runtime) if judged_by_teacher(teacher.spec, split) else None
    truth = open_predictor(judge, workload.runtime, workload.device) if judge else None
    with reader.batches(split.most_scored, workload.device) as batches:
        return teacher.spec.task.contest(old, new, truth, track(batches, "comparing"))


def why_index_breaks(
    champion: Bundle | Stored,
    challenger: Bundle | Stored,
    teacher: Bundle,
    split: Split,
    workload: Workload,
    limit: float,
) -> str | None:
    """An embedder's callers keep the vectors that the champion has given them, and search those with the new ones."""
    if not teacher.spec.task.fills_index:
        return None
    old, new = (_outputs_as_served(model, split, workload) for model in (champion, challenger))
    judge = None
    if judged_by_teacher(teacher.spec, split):
        judge = _outputs_as_served(export_baseline(teacher, workload.runtime), split, workload)
    return teacher.spec.task.why_index_breaks(old, new, judge, limit)


def _outputs_as_served(model: Bundle | Stored, split: Split, workload: Workload) -> Outputs:
    """With the model's own preprocessing, since two versions may cut a long text at different lengths."""
    reader = open_reader(split, model.spec, torch.device("cpu"))
    predictor = open_predictor(model, workload.runtime, workload.device, workload.batch_size)
    read_as_served(reader, workload.batch_size, model)
    with reader.batches(split.most_scored, workload.device) as batches:
        for batch in track(batches, "checking the index"):
            yield predictor(batch.inputs), batch.targets


def judged_by_teacher(spec: ModelSpec, split: Split) -> bool:
    return not spec.task.has_truth(split)
