"""Measure a challenger against the champion, on the same samples and in the same minutes."""

import torch

from slimgate.core.base.progress import track
from slimgate.core.config.recipe import Workload
from slimgate.core.config.section import Count
from slimgate.core.data.dataset import Split
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.measure.timing import time_against
from slimgate.core.models.bundle import Bundle, ModelSpec, Stored
from slimgate.core.models.effort import Effort
from slimgate.core.models.feed import open_reader
from slimgate.core.models.labels import class_names
from slimgate.core.reports.policy import Contest
from slimgate.core.runtimes.export import export_baseline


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
    if champion.preprocessing != challenger.preprocessing:
        return "has other preprocessing or another tokenizer"
    return None


def hold_contest(
    champion: Bundle | Stored,
    challenger: Bundle | Stored,
    teacher: Bundle,
    split: Split,
    workload: Workload,
    pairs: Count,
) -> Contest:
    timing = time_against(champion, challenger, workload, Effort.of_timing(teacher, workload).verdict_pairs(pairs))
    old, new = (open_predictor(model, workload.runtime, workload.device) for model in (champion, challenger))
    judge = export_baseline(teacher, workload.runtime) if judged_by_teacher(teacher.spec, split) else None
    truth = open_predictor(judge, workload.runtime, workload.device) if judge else None
    batches = open_reader(split, challenger.spec, torch.device("cpu")).batches(split.most_scored)
    measure, gain, p_value = teacher.spec.task.contest(old, new, truth, track(batches, "comparing"))
    return Contest(
        measure=measure, gain=gain, p_value=p_value, speedup=timing.speedup, speedup_interval=timing.speedup_interval()
    )


def judged_by_teacher(spec: ModelSpec, split: Split) -> bool:
    return not spec.task.labels_itself and split.samples[0].label is None
