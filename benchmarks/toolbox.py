"""Each option against the default at equal time. All but plain pruning start from the same cut."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.common import Setting
from slimgate.core.config.options import MaskedConfig, PlainConfig, QatConfig, SparsityConfig, ThroughputConfig
from slimgate.core.config.recipe import FinetuneConfig
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.latency_profile import make_probe
from slimgate.core.measure.throughput import sweep_batch_sizes
from slimgate.core.measure.timing import time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.feed import open_reader
from slimgate.core.precision.choice import ship
from slimgate.core.run import stages
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.zeros import describe_zeros
from slimgate.core.structure.limits import Limits
from slimgate.core.toolbox.plain import plan_by_ratio
from slimgate.core.training import loop

_TRIAL_STEPS, _PAIRS = 6, 30
_MEMORY_GB = 4
_FULL, _INT8 = PrecisionPlan(name="fp32"), PrecisionPlan(name="int8")

# Takes a student and a number of steps.
Trainer = Callable[[Bundle, int], tuple[Bundle, Any]]


class _Study:
    def __init__(self, setting: Setting, steps: int = 300) -> None:
        self.setting, self.teacher, self.data, self.rows = (
            setting,
            setting.teacher,
            setting.data,
            list[dict[str, Any]](),
        )
        recipe, self._judge = setting.recipe, Judge(setting.teacher, setting.feed)
        self.steps, start = str(steps), time.perf_counter()
        aimed = (self.data, setting.profile, recipe.target)
        gated = stages.build_gated_student(self.teacher, *aimed, recipe.importance)
        gated, _ = stages.lagrangian_train(gated, *aimed, recipe.search, recipe.probes)
        self.cut, _ = stages.export_pruned(self.teacher, gated, *aimed, recipe.probes, recipe.refit)
        self.cut_seconds = time.perf_counter() - start
        self.default, self.seconds = _timed(self.finetuner(), self.cut, steps)
        self.record("teacher", self.teacher, 0)
        self.shipped = self.record("default", self.default, self.cut_seconds + self.seconds, self.steps)

    def finetuner(self, masked: MaskedConfig | None = None, **settings: Any) -> Trainer:
        masked = masked or MaskedConfig()
        return lambda x, steps: stages.kd_finetune(self.teacher, x, self.data, _config(steps, **settings), masked)

    def masker(self, **settings: Any) -> Trainer:
        def recover(student: Bundle, steps: int) -> tuple[Bundle, Any]:
            masked = MaskedConfig(mode="before", steps=steps, **settings)
            return stages.recover_masked(self.teacher, student, self.data, _config(steps), masked)

        return recover

    def compare(
        self, name: str, *trainers: Trainer, start: Bundle | None = None, spent: float = 0, plan: PrecisionPlan = _FULL
    ) -> None:
        """The trainers share what is left of the default's time, after `spent` on the start."""
        student, spent, counts = start or self.cut, spent or self.cut_seconds, []
        for number, trainer in enumerate(trainers):
            share = (self.cut_seconds + self.seconds - spent) / (len(trainers) - number)
            counts.append(_steps_within(share, trainer, student))
            student, seconds = _timed(trainer, student, counts[-1])
            spent += seconds
        self.record(name, student, spent, " + ".join(map(str, counts)), plan)

    def compare_int8(self) -> None:
        static, quantize = _INT8.model_copy(update={"static": True}), self.setting.recipe.quantize

        def qat(student: Bundle, steps: int) -> tuple[Bundle, Any]:
            settings = (_config(steps), QatConfig(steps=steps), static, quantize)
            return stages.train_quantized(self.teacher, student, self.data, *settings)

        self.record("default, in int8", self.default, self.cut_seconds + self.seconds, self.steps, _INT8)
        self.compare("`qat.steps`", self.finetuner(), qat, plan=static)

    def record(
        self, name: str, student: Bundle, seconds: float, steps: str = "", plan: PrecisionPlan = _FULL
    ) -> Bundle:
        setting, spec = self.setting, self.teacher.spec
        shipped = ship(student, plan, setting.feed, setting.recipe.quantize)
        predictor, batches = onnx_predictor(shipped, "cpu"), open_reader(setting.reporting, spec, torch.device("cpu"))
        row = {
            "option": name,
            "steps": steps,
            "seconds": seconds,
            "speedup": time_against(export_baseline(self.teacher), shipped, setting.recipe.workload, _PAIRS).speedup,
            "accuracy": measure_quality(
                ((predictor(x.inputs), x.targets) for x in batches.batches()), spec.labels
            ).accuracy,
            "kl": self._judge.score_file(shipped, "cpu").kl,
        }
        self.rows.append(row | describe_zeros(shipped))
        print(self.rows[-1], flush=True)
        return shipped


def compare_on_resnet(data: Path) -> dict[str, Any]:
    study = _Study(setting := Setting(data))
    teacher, recipe = study.teacher, setting.recipe

    # Finding the ratio is not charged.
    probe, limits = make_probe(teacher, setting.profile, recipe.target), Limits(teacher.structure, recipe.pruning)
    ratios = (PlainConfig(ratio=percent / 100) for percent in range(20, 90, 2))
    plain = next(x for x in ratios if probe(plan_by_ratio(teacher, limits, x), 30) <= 1 / recipe.target.speedup)
    cut, spent = _timed(
        lambda *_: stages.prune_plain(teacher, study.data, plain, recipe.pruning, recipe.refit), teacher, 0
    )
    study.compare(f"`plain.ratio={plain.ratio:g}`", study.finetuner(), start=cut, spent=spent)

    for zeros in (0.5, "2:4", 0.8):
        sparse, _ = stages.sparsify(teacher, study.cut, study.data, SparsityConfig(zeros=zeros))
        study.compare(f"`sparsity.zeros={zeros}`", study.finetuner(), start=sparse)
    study.compare_int8()
    return {"rows": study.rows}


def compare_batch_sizes(data: Path) -> dict[str, Any]:
    study = _Study(setting := Setting(data))
    # The search depends on what the process holds, so it runs once, and is not charged.
    size = int(study.finetuner(memory_gb=_MEMORY_GB)(study.cut, 1)[1].summary["batch_size"])
    study.compare(f"`finetune.memory_gb={_MEMORY_GB}`: batch {size}", study.finetuner(batch_size=size))
    throughput = sweep_batch_sizes(study.shipped, setting.recipe.workload, ThroughputConfig(max_latency_ms=50))
    return {"rows": study.rows, "throughput": throughput.model_dump()}


def compare_on_vit(data: Path) -> dict[str, Any]:
    study = _Study(Setting(data, "vit"), steps=80)
    study.compare("`masked.mode=before`, pixels", study.masker(target="pixels"), study.finetuner())
    study.compare("`masked.mode=beside`, tokens", study.finetuner(MaskedConfig(mode="beside")))
    return {"rows": study.rows}


def _config(steps: int, **settings: Any) -> FinetuneConfig:
    return FinetuneConfig(steps=steps, validate_every=steps, **settings)


def _timed(trainer: Trainer, student: Bundle, steps: int) -> tuple[Bundle, float]:
    start = time.perf_counter()
    return trainer(student, steps)[0], time.perf_counter() - start


def _steps_within(seconds: float, trainer: Trainer, student: Bundle) -> int:
    """By a short trial, which gives the time of a step and that of all the rest."""
    durations, step = [], loop._Trainer.step

    def timed_step(self: Any, number: int) -> None:
        start = time.perf_counter()
        step(self, number)
        durations.append(time.perf_counter() - start)

    with mock.patch.object(loop._Trainer, "step", timed_step):
        _, whole = _timed(trainer, student, _TRIAL_STEPS)
    pace = statistics.median(durations)
    return max(1, round(_TRIAL_STEPS + (seconds - whole) / pace))
