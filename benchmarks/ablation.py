"""What each lever is worth. These figures chose the defaults, so they come from held-out training images."""

from pathlib import Path
from typing import Any

from benchmarks.common import Setting
from slimgate.core.config.recipe import FinetuneConfig, ImportanceConfig, PruningConfig, RefitConfig
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.latency_profile import make_probe
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.refit import refit_layers
from slimgate.core.pruning.search import lagrangian_train
from slimgate.core.pruning.solver import solve
from slimgate.core.pruning.student import GatedStudent, initial_logits
from slimgate.core.structure.limits import Limits
from slimgate.core.training.distill import finetune

_STEPS = 150


class _Study:
    def __init__(self, data: Path) -> None:
        self.setting = setting = Setting(data, settings={"data.holdout": 0.2})
        self.teacher, self.feed, self.cost = setting.teacher, setting.feed, setting.profile.cost
        self.damage = score_units(self.teacher, self.feed, ImportanceConfig())
        self.rows: list[dict[str, Any]] = []
        self._judge = Judge(self.teacher, self.feed)
        self._probe = make_probe(self.teacher, setting.profile, setting.recipe.target)

    def cut(self, speedup: float = 2, damage: Any = None, search: bool = False, **pruning: Any) -> Bundle:
        limits, budget = Limits(self.teacher.structure, PruningConfig(**pruning)), 1 / speedup
        gated = GatedStudent(self.teacher, initial_logits(damage or self.damage, self.cost, budget, limits), self.cost)
        if search:
            gated, _ = lagrangian_train(gated, self.feed, budget, limits, self.setting.recipe.search, None, 1)
        return gated.bundle.pruned(solve(gated.logits, self.cost, budget, limits))

    def refit_layers(self, cut: Bundle, rounds: int = 1) -> Bundle:
        return refit_layers(self.teacher, cut, self.feed, RefitConfig(rounds=rounds))

    def record(self, variant: str, student: Bundle) -> Bundle:
        score = self._judge(student.working_copy(self.feed.device))
        row = {"variant": variant, "speedup": 1 / self._probe(student.spec.plan, 30)}
        dropped = sum(not kept for kept in student.spec.plan.values())
        self.rows.append(row | score.holdout_figures() | {"dropped_blocks": dropped})
        print(self.rows[-1], flush=True)
        return student


def ablate_resnet18(data: Path) -> list[dict[str, Any]]:
    study = _Study(data)
    cut, rounds = study.cut(), RefitConfig().rounds
    study.record("second-order cut, no refit", cut)
    study.record("second-order cut, one refit round (A)", study.refit(cut))
    magnitude = score_units(study.teacher, study.feed, ImportanceConfig(method="magnitude"))
    study.record("A by magnitude", study.refit(study.cut(damage=magnitude)))
    study.record("A with streams left whole", study.refit(study.cut(kinds=["channels", "block"])))
    study.record("A with gate training", study.refit(study.cut(search=True)))
    study.record("A by magnitude, with gate training", study.refit(study.cut(damage=magnitude, search=True)))
    refitted = study.record(f"A with {rounds} refit rounds (B)", study.refit(cut, rounds))
    for variant, settings in {
        f"B with {_STEPS} distillation steps (C)": {},
        "C without whitening": {"whiten": False},
        "C without hidden features": {"features": 0},
        "C without labels": {"label_loss": 0},
        "C with BatchNorm recalibrated": {"batchnorm": "recalibrate"},
    }.items():
        study.record(
            variant, finetune(study.teacher, refitted, study.feed, FinetuneConfig(steps=_STEPS, **settings))[0]
        )
    return study.rows


def ablate_blocks(data: Path) -> list[dict[str, Any]]:
    study = _Study(data)
    study.record("A at 6×", study.refit(study.cut(6)))
    study.record("A at 6× with every block kept", study.refit(study.cut(6, max_dropped_blocks=0)))
    return study.rows
