"""Magnitude pruning of a transformer, with the target, precision and training time of slimgate's run."""

from pathlib import Path

from benchmarks.common import Setting
from benchmarks.page import Lines
from benchmarks.plain_distillation import distil_for
from benchmarks.results import TRANSFORMERS, to_match
from slimgate.core.config.recipe import ImportanceConfig, ProbeConfig, PruningConfig
from slimgate.core.feeding.effort import count_work
from slimgate.core.measure.latency_profile import CostModel, Prober
from slimgate.core.measure.timer import time_against
from slimgate.core.precision.selection import choose_precision
from slimgate.core.precision.shipping import ship
from slimgate.core.precision.survey import survey_precisions
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.solver import tighten
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.structure.limits import Limits

_PAIRS = 30


def prune_by_magnitude(run: str, data: Path) -> Lines:
    """Every layer loses the same share of its heads and MLP units. Finding that share is not charged."""
    (ours, allowed, remark), setting = to_match(TRANSFORMERS, run, "training"), Setting(data, run)
    teacher, feed, recipe, workload = setting.teacher, setting.feed, setting.recipe, setting.recipe.workload
    frontier = survey_precisions(teacher, feed.data, recipe.precision, workload, recipe.quantize, static=False)
    precision = choose_precision(
        teacher, feed.data, recipe.precision, recipe.target, workload, recipe.quantize, frontier
    )
    limits = Limits(teacher.structure, PruningConfig(kinds=["heads", "mlp"]))
    sizes = score_units(teacher, feed, ImportanceConfig(method="magnitude"))
    ranks = {site.name: (sizes[site.name].argsort().argsort() + 0.5) / site.size for site in limits.sites}
    macs, prober = count_work(teacher)["macs"], Prober(teacher, workload, precision)
    uncut = prober(teacher.structure.keep_all(), _PAIRS)
    cost = CostModel(terms=list(macs.items())).scaled(1 / sum(macs.values()) / uncut.speedup)
    budget, probes = 1 / recipe.target.speedup, ProbeConfig(attempts=5)
    plan, _ = tighten(ranks, cost, budget, limits, lambda plan, _: 1 / prober(plan, _PAIRS).speedup, probes)

    student, seconds = distil_for(setting, teacher.pruned(plan), allowed)
    shipped = ship(student, precision, feed, recipe.quantize)
    line = {"run": f"{ours['run']}, by magnitude", "teacher": ours["teacher"], "student": setting.score(shipped)}
    line["speed-up"] = f"{time_against(export_baseline(teacher), shipped, workload, _PAIRS).speedup:.2f}×"
    yield TRANSFORMERS, line | {"precision": precision.name, "training": f"{seconds / 60:.1f} min{remark}"}
