"""What each lever is worth. These figures chose the defaults, so they come from held-out training images."""

import json
import time
from pathlib import Path
from typing import Any

from benchmarks.common import RUNS, WORK, Setting
from benchmarks.page import Cells, Lines, percent
from slimgate.core.base.clock import Clock
from slimgate.core.config.loops import FinetuneConfig, RefitConfig, SearchConfig
from slimgate.core.config.recipe import ImportanceConfig, PruningConfig
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.latency_profile import LatencyProfile, make_probe
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.refit import refit_layers
from slimgate.core.pruning.search import lagrangian_train
from slimgate.core.pruning.solver import solve
from slimgate.core.pruning.student import GatedStudent, initial_logits
from slimgate.core.reports.verdict import held_out_by_stage
from slimgate.core.run import cut_stages
from slimgate.core.structure.limits import Limits
from slimgate.core.training.distill import finetune

_STEPS, _ROUNDS = 150, RefitConfig().rounds
_GATE_STEPS = 25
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


def ablate_text_gates(name: str, data: Path) -> Lines:
    """The student that the row `name` has left, against the same with trained gates, in the same time."""
    setting, store = Setting(data, name), WORK / name / ".slimgate"
    recipe, report = setting.recipe, json.loads((WORK / name / "out/report.json").read_text())
    (teacher_file,), (gates_file,), (profile_file,) = (
        store.glob(f"**/{pattern}")
        for pattern in ("teacher/**/manifest.json", "gated_student/**/cost.json", "profile/**/record.json")
    )
    teacher, gated = Bundle.open(teacher_file.parent), GatedStudent.open(gates_file.parent)
    aimed = (setting.data, LatencyProfile.model_validate_json(profile_file.read_text()), recipe.target)

    def line(gate_seconds: float, distilling: float, figures: dict[str, dict[str, float]]) -> tuple[str, Cells]:
        cells = {"run": RUNS[name].title, "gates": f"{gate_seconds / 60:.1f} min"}
        cells |= {"KL after the refit": f"{figures['refit']['kl']:.3f}", "distillation": f"{distilling / 60:.1f} min"}
        cells |= {"KL": f"{figures['fine-tune']['kl']:.3f}", "held-out score": f"{figures['fine-tune']['score']:.1f}"}
        return "Ablation of the gates on text", cells

    yield line(0, report["step_seconds"]["kd_finetune"], report["stages"])
    start = time.perf_counter()
    gated, _ = cut_stages.lagrangian_train(gated, *aimed, SearchConfig(steps=_GATE_STEPS), recipe.probes, teacher)
    gate_seconds = time.perf_counter() - start
    student, cut = cut_stages.export_pruned(teacher, gated, *aimed, recipe.probes, recipe.refit)
    clock = Clock(budget=report["step_seconds"]["kd_finetune"] - gate_seconds, started=time.time())
    start = time.perf_counter()
    _, tuned = finetune(
        teacher, student, Feed(setting.data.model_copy(update={"clock": clock}), teacher), recipe.finetune
    )
    yield line(gate_seconds, time.perf_counter() - start, held_out_by_stage({"cut": cut, "fine-tune": tuned}))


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
