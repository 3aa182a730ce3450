"""Magnitude pruning of a transformer, with the target, precision and training time of slimgate's run."""

from pathlib import Path
from typing import Any

import torch

from benchmarks.common import Setting, read
from benchmarks.plain_distillation import distil
from slimgate.core.config.recipe import ImportanceConfig, LoopConfig, ProbeConfig, PruningConfig
from slimgate.core.measure.cost import CostModel
from slimgate.core.measure.latency_profile import Prober
from slimgate.core.measure.timing import time_against
from slimgate.core.models.feed import open_reader
from slimgate.core.models.work import count_work
from slimgate.core.precision.choice import ship
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.tighten import tighten
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.limits import Limits

_TRAINING_STEPS = ("build_gated_student", "lagrangian_train", "export_pruned", "kd_finetune")
_PACE_SHARE = 0.04  # Of the training time, for a trial that sets the number of steps.
_SLOW_STEPS = 2
_PAIRS = 30


def training_seconds(report: dict[str, Any]) -> float:
    return sum(report["step_seconds"][step] for step in _TRAINING_STEPS)


def prune_by_magnitude(run: str, data: Path) -> dict[str, Any]:
    """Every layer loses the same share of its heads and MLP units. Finding that share is not charged."""
    ours, setting = read(run)["report"], Setting(data, run)
    teacher, feed, workload = setting.teacher, setting.feed, setting.recipe.workload
    precision = PrecisionPlan(name=ours["precision"], float_layers=ours["float_layers"])
    limits = Limits(teacher.structure, PruningConfig(kinds=["heads", "mlp"]))
    sizes = score_units(teacher, feed, ImportanceConfig(method="magnitude"))
    ranks = {site.name: (sizes[site.name].argsort().argsort() + 0.5) / site.size for site in limits.sites}
    macs, prober = count_work(teacher)["macs"], Prober(teacher, workload, precision)
    cost = CostModel(terms=list(macs.items())).scaled(1 / sum(macs.values()) / (ours["precision_speedup"] or 1))
    budget, probes = 1 / ours["target"]["speedup"], ProbeConfig(attempts=5)
    plan, _ = tighten(ranks, cost, budget, limits, lambda plan, _: 1 / prober(plan, _PAIRS).speedup, probes)

    cut, allowed = teacher.pruned(plan), training_seconds(ours)
    trial = max(3, round(_PACE_SHARE * feed.effort.steps(700)))
    # The first steps are slow, so two trials are subtracted.
    longer, shorter = (distil(setting, cut, LoopConfig(steps=_SLOW_STEPS + more))[1] for more in (trial, 0))
    steps = round(allowed * trial / (longer - shorter))
    student, seconds = distil(setting, cut, LoopConfig(steps=steps))
    shipped = ship(student, precision, feed, setting.recipe.quantize)
    batches = open_reader(setting.reporting, teacher.spec, torch.device("cpu")).batches(setting.reporting.most_scored)
    predictor = onnx_predictor(shipped, "cpu")
    return {
        "steps": steps,
        "seconds": seconds,
        "quality": measure_quality(
            ((predictor(x.inputs), x.targets) for x in batches), teacher.spec.labels
        ).model_dump(),
        "speedup": time_against(export_baseline(teacher), shipped, workload, _PAIRS).speedup,
    }
