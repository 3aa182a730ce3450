"""Torch-Pruning at its best, with slimgate's measured speed-up and wall time."""

import copy
from pathlib import Path

import torch
from torch import nn

from benchmarks.common import Setting
from benchmarks.page import Lines, number, percent
from benchmarks.plain_distillation import distil
from benchmarks.results import RESNETS, to_match
from slimgate.core.config.recipe import LoopConfig
from slimgate.core.measure.evaluation import Judge, evaluate
from slimgate.core.measure.timer import time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.inference import recalibrate_batchnorm
from slimgate.core.runtimes.export import export_baseline, export_onnx

_BATCH = 32
_TRIAL_STEPS = 60
_RATES = (3e-4, 1e-3, 3e-3)


def run_peer(data: Path) -> Lines:
    """The search for the ratio and for the learning rate is not charged to the peer's time."""
    (ours, allowed, remark), setting = to_match(RESNETS, "resnet18-2x", "time"), Setting(data)
    teacher, feed, workload = setting.teacher, setting.feed, setting.recipe.workload
    baseline, judge = export_baseline(teacher), Judge(teacher, feed)

    scored = copy.deepcopy(teacher.model)
    for index in range(16):
        batch = feed.batch("taylor", index, _BATCH)
        nn.functional.cross_entropy(scored(*batch.inputs), batch.labels).backward()

    candidates, low, high, wanted = [], 0.1, 0.6, number(ours["speed-up"])
    for _ in range(7):
        ratio = (low + high) / 2
        cut = Bundle(_prune(scored, *teacher.example(1), ratio), teacher.spec)
        speedup = time_against(baseline, export_onnx(cut), workload, 60).speedup
        candidates.append((abs(speedup - wanted), cut))
        low, high = (ratio, high) if speedup < wanted else (low, ratio)
    _, cut = min(candidates, key=lambda candidate: candidate[0])
    recalibrate_batchnorm(cut.model, feed.inputs("batchnorm", 512, 64))

    def recover(rate: float, steps: int) -> tuple[Bundle, float]:
        student, seconds = distil(setting, cut, LoopConfig(steps=steps, batch_size=_BATCH, learning_rate=rate))
        recalibrate_batchnorm(student.model, feed.inputs("batchnorm", 512, 64))
        return student, seconds

    trials = {rate: recover(rate, _TRIAL_STEPS) for rate in _RATES}
    trial_kl = {rate: judge(trial.model).kl for rate, (trial, _) in trials.items()}
    rate = min(trial_kl, key=trial_kl.__getitem__)
    steps = round(allowed * _TRIAL_STEPS / min(seconds for _, seconds in trials.values()))
    student, seconds = recover(rate, steps)
    shipped = export_onnx(student)
    evaluation = evaluate(teacher, shipped, setting.reporting, "cpu")
    line = {"run": f"{ours['run']}, by Torch-Pruning", "teacher": percent(evaluation.teacher.accuracy)}
    line |= {"top-1": percent(evaluation.student.accuracy), "agreement": percent(evaluation.agreement)}
    line["speed-up"] = f"{time_against(baseline, shipped, workload, 240).speedup:.2f}×"
    yield RESNETS, line | {"time": f"{seconds / 60:.1f} min{remark}"}
    trial_cells = {f"held-out KL at {tried:g}": f"{kl:.2f}" for tried, kl in trial_kl.items()}
    yield "The peer's trials", trial_cells | {"rate taken": f"{rate:g}", "steps": steps}


def _prune(scored: nn.Module, example: torch.Tensor, ratio: float) -> nn.Module:
    import torch_pruning  # An extra, which no other row needs.

    model = copy.deepcopy(scored)
    for parameter, original in zip(model.parameters(), scored.parameters(), strict=True):
        parameter.grad = original.grad.clone()
    torch_pruning.pruner.BasePruner(
        model,
        example,
        importance=torch_pruning.importance.GroupTaylorImportance(),
        pruning_ratio=ratio,
        global_pruning=True,
        isomorphic=True,
        round_to=16,
        ignored_layers=[model.fc],
    ).step()
    model.zero_grad()
    return model
