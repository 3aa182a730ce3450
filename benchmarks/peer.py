"""Torch-Pruning at its best, with the target, precision and training time of slimgate's run."""

import copy
import math
from pathlib import Path

from torch import nn

from benchmarks.common import IMAGENET_RUNS, RUNS, Setting
from benchmarks.page import Lines, number
from benchmarks.plain_distillation import distil
from benchmarks.results import IMAGENET, RESNETS, to_match
from slimgate.core.config.loops import LoopConfig
from slimgate.core.feeding.effort import Effort
from slimgate.core.feeding.inference import autocast, recalibrate_batchnorm
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.timer import export_for_timing, time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.shipping import ship
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.layers import has_batchnorm, weighted_layers

_TRIAL_STEPS = 24
_RATES, _TRANSFORMER_RATES = (1e-4, 3e-4, 1e-3), (3e-5, 1e-4)


def run_peer(run: str, data: Path) -> Lines:
    """Its scores, and the searches for the ratio and the learning rate, are not charged to the peer's time."""
    table, setting = IMAGENET if run in IMAGENET_RUNS else RESNETS, Setting(data, run)
    ours, allowed, remark = to_match(table, run, "training")
    teacher, feed, recipe, workload = setting.teacher, setting.feed, setting.recipe, setting.recipe.workload
    baseline, judge, precision = export_baseline(teacher), Judge(teacher, feed), ours.get("precision") or "fp32"
    plan, size = PrecisionPlan(name=precision), 2 * feed.effort.batch_size
    pairs = Effort.of_timing(teacher, workload).count("auto", usual=30, least=8)

    scored = copy.deepcopy(teacher.model)
    for index in range(feed.effort.count("auto", usual=512, least=128) // size):
        batch = feed.batch("taylor", index, size)
        with autocast(feed.mixed_precision, feed.device):
            loss = nn.functional.cross_entropy(scored(*batch.inputs), batch.labels)
        loss.backward()

    candidates, low, high, wanted = [], 0.0, 0.64, number(ours["speed-up"])
    for _ in range(6):
        ratio = (low + high) / 2
        cut = Bundle(_prune(scored, teacher, ratio), teacher.spec)
        speedup = time_against(baseline, export_for_timing(cut, plan, workload.runtime), workload, pairs).speedup
        candidates.append((abs(speedup - wanted), cut))
        low, high = (ratio, high) if speedup < wanted else (low, ratio)
    _, cut = min(candidates, key=lambda candidate: candidate[0])

    def recover(rate: float, steps: int) -> tuple[Bundle, float]:
        student, seconds = distil(setting, cut, LoopConfig(steps=steps, batch_size=size, learning_rate=rate))
        if has_batchnorm(student.model):
            with autocast(feed.mixed_precision, feed.device):
                recalibrate_batchnorm(student.model, feed.inputs("batchnorm", 256, 64))
        return student, seconds

    brief = max(6, math.ceil(_TRIAL_STEPS * feed.effort.share))
    trials = {rate: recover(rate, brief) for rate in (_TRANSFORMER_RATES if teacher.structure.has_heads else _RATES)}
    trial_kl = {rate: judge(trial.working_copy(feed.device)).kl for rate, (trial, _) in trials.items()}
    rate = min(trial_kl, key=trial_kl.__getitem__)
    steps = round(allowed * brief / min(seconds for _, seconds in trials.values()))
    student, seconds = recover(rate, steps)
    shipped = ship(student, plan, feed, recipe.quantize)
    line = {"run": f"{RUNS[run].title}, by Torch-Pruning", "teacher": ours["teacher"], "top-1": setting.score(shipped)}
    line["speed-up"] = f"{time_against(baseline, shipped, workload, 4 * pairs).speedup:.2f}×"
    line |= {"precision": precision} if table == IMAGENET else {}
    yield table, line | {"training": f"{seconds / 60:.1f} min{remark}"}
    tried = ", ".join(f"{kl:.2f} at {x:g}" for x, kl in trial_kl.items())
    yield "The peer's trials", {"held-out KL by rate": tried, "steps": steps}


def _prune(scored: nn.Module, teacher: Bundle, ratio: float) -> nn.Module:
    """Of a ViT, the units of the MLPs, which hold two thirds of its arithmetic."""
    import torch_pruning  # An extra, which no other row needs.

    model = copy.deepcopy(scored)
    for parameter, original in zip(model.parameters(), scored.parameters(), strict=True):
        parameter.grad = original.grad.clone()
    layers, heads = weighted_layers(model), teacher.spec.architecture.heads
    whole = [name for name in layers if not name.endswith(".fc1")] if teacher.structure.has_heads else heads
    torch_pruning.pruner.BasePruner(
        model,
        *teacher.example(1),
        importance=torch_pruning.importance.GroupTaylorImportance(),
        pruning_ratio=ratio,
        global_pruning=True,
        isomorphic=True,
        round_to=16,
        ignored_layers=[layers[name] for name in whole],
    ).step()
    model.zero_grad()
    return model
