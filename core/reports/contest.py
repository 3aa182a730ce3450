"""Measure a challenger against the champion, on the same samples and in the same minutes."""

import math

import numpy as np
import torch
from torch.nn import functional

from slimgate.core.data.batch import Batch
from slimgate.core.data.dataset import Split
from slimgate.core.models.feed import open_reader
from slimgate.core.models.effort import Effort
from slimgate.core.measure.evaluation import Predictor, onnx_predictor
from slimgate.core.models.bundle import Bundle, ModelSpec, Stored
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.measure.timing import time_against
from slimgate.core.models.labels import class_names
from slimgate.core.base.progress import track
from slimgate.core.reports.policy import Contest
from slimgate.core.config.recipe import Workload
from slimgate.core.config.section import Count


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
    spec, labelled = challenger.spec, split.samples[0].label is not None
    old, new = (onnx_predictor(model, workload.device) for model in (champion, challenger))
    batches = track(open_reader(split, spec, torch.device("cpu")).batches(split.most_scored), "comparing")
    if spec.generates:
        # Tokens of one window are not independent, so each window counts once.
        windows = (window for batch in batches for window in batch.split(len(batch)))
        gain, p_value = perplexity_gain(np.array([_surprise(old, x) - _surprise(new, x) for x in windows]))
    else:
        truth = None if labelled else onnx_predictor(export_baseline(teacher), workload.device)
        gain, p_value = accuracy_gain(np.concatenate([_extra_hits(old, new, truth, batch) for batch in batches]))
    return Contest(
        measure="perplexity" if spec.generates else "top-1" if labelled else "agreement",
        gain=gain,
        p_value=p_value,
        speedup=timing.speedup,
        speedup_interval=timing.speedup_interval(),
    )


def accuracy_gain(extra_hits: np.ndarray) -> tuple[float, float]:
    """Points, and an exact sign test on the samples that only one of the two gets right."""
    from scipy import stats

    won, decided = (extra_hits > 0).sum(), (extra_hits != 0).sum()
    return 100 * float(extra_hits.mean()), float(stats.binom.sf(won - 1, decided, 0.5))


def perplexity_gain(nats_saved: np.ndarray) -> tuple[float, float]:
    """Percent, and a paired t-test over the windows."""
    from scipy import stats

    p_value = float(stats.ttest_1samp(nats_saved, 0, alternative="greater").pvalue)
    return 100 * (1 - math.exp(-nats_saved.mean())), 1.0 if math.isnan(p_value) else p_value


def _extra_hits(old: Predictor, new: Predictor, truth: Predictor | None, batch: Batch) -> np.ndarray:
    right = batch.targets if truth is None else truth(batch.inputs).argmax(1)
    assert right is not None
    before, after = (predictor(batch.inputs).argmax(1).eq(right) for predictor in (old, new))
    return (after.int() - before.int()).numpy()


def _surprise(predictor: Predictor, window: Batch) -> float:
    assert window.targets is not None
    return functional.cross_entropy(predictor(window.inputs), window.targets).item()
