"""What each lever is worth. These figures chose the defaults, so they come from held-out training images."""

from pathlib import Path
from typing import Any

from benchmarks.common import Setting
from benchmarks.page import Cells, Lines, percent
from slimgate.core.config.loops import FinetuneConfig, RefitConfig
from slimgate.core.config.recipe import ImportanceConfig, PruningConfig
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

_STEPS, _ROUNDS = 150, RefitConfig().rounds
_A, _B = "second-order cut, one refit round (A)", f"A with {_ROUNDS} refit rounds (B)"


class _Study:
    def __init__(self, data: Path, title: str = "Ablation: ResNet-18 at 2×, on 600 held-out training images") -> None:
        self.setting = setting = Setting(data, settings={"data.holdout": 0.2})
        self.teacher, self.feed, self.cost = setting.teacher, setting.feed, setting.profile.cost
        self.damage = score_units(self.teacher, self.feed, ImportanceConfig())
        self._title, self._judge = title, Judge(self.teacher, self.feed)
        self._probe = make_probe(self.teacher, setting.profile, setting.recipe.target)

    def cut(self, speedup: float = 2, damage: Any = None, search: bool = False, **pruning: Any) -> Bundle:
        limits, budget = Limits(self.teacher.structure, PruningConfig(**pruning)), 1 / speedup
        gated = GatedStudent(self.teacher, initial_logits(damage or self.damage, self.cost, budget, limits), self.cost)
        if search:
            gated, _ = lagrangian_train(gated, self.feed, budget, limits, self.setting.recipe.search, None, 1)
        return gated.bundle.pruned(solve(gated.logits, self.cost, budget, limits))

    def refit(self, cut: Bundle, rounds: int = 1) -> Bundle:
        return refit_layers(self.teacher, cut, self.feed, RefitConfig(rounds=rounds))

    def magnitudes(self) -> Any:
        return score_units(self.teacher, self.feed, ImportanceConfig(method="magnitude"))

    def line(self, variant: str, student: Bundle) -> tuple[str, Cells]:
        score = self._judge(student.working_copy(self.feed.device))
        return self._title, {
            "variant": variant,
            "speed-up": f"{1 / self._probe(student.spec.plan, 30):.2f}×",
            "blocks dropped": sum(not kept for kept in student.spec.plan.values()),
            "KL": f"{score.kl:.3f}",
            "agreement": percent(score.agreement),
            "top-1": percent(score.student.accuracy),
        }


def ablate_cut(data: Path) -> Lines:
    study = _Study(data)
    yield study.line("second-order cut, no refit", cut := study.cut())
    yield study.line(_A, study.refit(cut))
    yield study.line("A by magnitude", study.refit(study.cut(damage=study.magnitudes())))
    yield study.line("A with streams left whole", study.refit(study.cut(kinds=["channels", "block"])))
    yield study.line(_B, study.refit(cut, _ROUNDS))


def ablate_gates(data: Path) -> Lines:
    study = _Study(data)
    yield study.line(_A, study.refit(study.cut()))
    for variant, damage in {"A": study.damage, "A by magnitude,": study.magnitudes()}.items():
        yield study.line(f"{variant} with gate training", study.refit(study.cut(damage=damage, search=True)))


def ablate_distillation(data: Path) -> Lines:
    study = _Study(data)
    yield study.line(_B, refitted := study.refit(study.cut(), _ROUNDS))
    for variant, settings in {
        f"B with {_STEPS} distillation steps (C)": {},
        "C without whitening": {"whiten": False},
        "C without hidden features": {"features": 0},
        "C without labels": {"label_loss": 0},
        "C with BatchNorm recalibrated": {"batchnorm": "recalibrate"},
    }.items():
        student, _ = finetune(study.teacher, refitted, study.feed, FinetuneConfig(steps=_STEPS, **settings))
        yield study.line(variant, student)


def ablate_blocks(data: Path) -> Lines:
    study = _Study(data, "Ablation of block dropping")
    yield study.line("A at 6×", study.refit(study.cut(6)))
    yield study.line("A at 6× with every block kept", study.refit(study.cut(6, max_dropped_blocks=0)))
