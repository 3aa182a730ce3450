"""Each option against the default at equal time. A row makes both, from one cut unless it prunes plainly."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.common import Setting
from benchmarks.page import Cells, Lines
from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.config.options import MaskedConfig, PlainConfig, QatConfig, SparsityConfig, ThroughputConfig
from slimgate.core.config.recipe import FormConfig
from slimgate.core.measure.benchmark import describe_zeros
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.latency_profile import make_probe
from slimgate.core.measure.throughput import sweep_batch_sizes
from slimgate.core.measure.timer import time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.shipping import ship
from slimgate.core.pruning.planner import UNTIMED
from slimgate.core.run import cut_stages, option_stages, stages
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.limits import Limits
from slimgate.core.toolbox.plain import plan_by_ratio
from slimgate.core.training import loop

_TRIAL_STEPS, _PAIRS = 6, 30
_MEMORY_GB = 4
_ON_RESNET, _ON_VIT = "The options on ResNet-18 at 2×", "The options on ViT-B at 1.5× and effort 0.5"
_FULL, _INT8 = PrecisionPlan(name="fp32"), PrecisionPlan(name="int8")

# Takes a student and a number of steps.
Trainer = Callable[[Bundle, int], tuple[Bundle, Any]]


class _Study:
    def __init__(self, title: str, setting: Setting, steps: int = 300) -> None:
        self._title, self.setting, self.teacher, self.data = title, setting, setting.teacher, setting.data
        recipe, self._judge = setting.recipe, Judge(setting.teacher, setting.feed)
        self.steps, start = str(steps), time.perf_counter()
        aimed = (self.data, setting.profile, recipe.target)
        gated = cut_stages.build_gated_student(
            self.teacher, *aimed, recipe.importance, FormConfig(kinds=[]), UNTIMED, recipe.refit
        )
        gated, _ = cut_stages.lagrangian_train(gated, *aimed, recipe.search, recipe.probes, self.teacher)
        self.cut, _ = cut_stages.export_pruned(self.teacher, gated, *aimed, recipe.probes, recipe.refit)
        self.cut_seconds = time.perf_counter() - start
        self.default, self.seconds = _timed(self.finetuner(), self.cut, steps)

    def default_line(self, name: str = "default", plan: PrecisionPlan = _FULL) -> tuple[str, Cells]:
        return self.line(name, self.default, self.cut_seconds + self.seconds, self.steps, plan)

    def finetuner(self, masked: MaskedConfig | None = None, **settings: Any) -> Trainer:
        masked = masked or MaskedConfig()
        return lambda x, steps: stages.kd_finetune(self.teacher, x, self.data, _config(steps, **settings), masked)

    def masker(self, **settings: Any) -> Trainer:
        def recover(student: Bundle, steps: int) -> tuple[Bundle, Any]:
            masked = MaskedConfig(mode="before", steps=steps, **settings)
            return option_stages.recover_masked(self.teacher, student, self.data, _config(steps), masked)

        return recover

    def compare(
        self, name: str, *trainers: Trainer, start: Bundle | None = None, spent: float = 0, plan: PrecisionPlan = _FULL
    ) -> tuple[str, Cells]:
        """The trainers share what is left of the default's time, after `spent` on the start."""
        student, spent, counts = start or self.cut, spent or self.cut_seconds, []
        for number, trainer in enumerate(trainers):
            share = (self.cut_seconds + self.seconds - spent) / (len(trainers) - number)
            counts.append(_steps_within(share, trainer, student))
            student, seconds = _timed(trainer, student, counts[-1])
            spent += seconds
        return self.line(name, student, spent, " + ".join(map(str, counts)), plan)

    def line(
        self, name: str, student: Bundle, seconds: float = 0, steps: str = "", plan: PrecisionPlan = _FULL
    ) -> tuple[str, Cells]:
        recipe = self.setting.recipe
        shipped = ship(student, plan, self.setting.feed, recipe.quantize)
        timing = time_against(export_baseline(self.teacher), shipped, recipe.workload, _PAIRS)
        zeros = describe_zeros(shipped)
        return self._title, {
            "option": name,
            "steps": steps,
            "time": f"{seconds:.0f} s" if seconds else "",
            "speed-up": f"{timing.speedup:.2f}×",
            "top-1": self.setting.score(shipped),
            "held-out KL": f"{abs(self._judge.score_file(shipped, 'onnxruntime', 'cpu').kl):.3f}",
            "zeros": f"{zeros['zeros']:.0%}",
            "compressed": f"{zeros['compressed_bytes'] / 1e6:.1f} MB",
        }


def compare_plain(data: Path) -> Lines:
    study = _Study(_ON_RESNET, setting := Setting(data))
    teacher, recipe = study.teacher, setting.recipe
    yield study.line("teacher", teacher)
    yield study.default_line()

    # Finding the ratio is not charged.
    probe, limits = make_probe(teacher, setting.profile, recipe.target), Limits(teacher.structure, recipe.pruning)
    ratios = (PlainConfig(ratio=percent / 100) for percent in range(20, 90, 2))
    plain = next(x for x in ratios if probe(plan_by_ratio(teacher, limits, x), 30) <= 1 / recipe.target.speedup)
    cut, spent = _timed(
        lambda *_: option_stages.prune_plain(teacher, study.data, plain, recipe.pruning, recipe.refit), teacher, 0
    )
    yield study.compare(f"`plain.ratio={plain.ratio:g}`", study.finetuner(), start=cut, spent=spent)


def compare_sparsity(zeros: float | str, data: Path) -> Lines:
    study = _Study(_ON_RESNET, Setting(data))
    yield study.default_line()
    sparse, _ = option_stages.sparsify(study.teacher, study.cut, study.data, SparsityConfig(zeros=zeros))
    yield study.compare(f"`sparsity.zeros={zeros}`", study.finetuner(), start=sparse)


def compare_qat(data: Path) -> Lines:
    study, static = _Study(_ON_RESNET, setting := Setting(data)), PrecisionPlan(name="int8", static=True)

    def qat(student: Bundle, steps: int) -> tuple[Bundle, Any]:
        settings = (_config(steps), QatConfig(steps=steps), static, setting.recipe.quantize)
        return option_stages.train_quantized(study.teacher, student, study.data, *settings)

    yield study.default_line("default, in int8", _INT8)
    yield study.compare("`qat.steps`", study.finetuner(), qat, plan=static)


def compare_batch_sizes(data: Path) -> Lines:
    study = _Study("Batch sizes on ResNet-18 at 2×", setting := Setting(data))
    yield study.line("teacher", study.teacher)
    yield study.default_line()
    # The search depends on what the process holds, so it runs once, and is not charged.
    size = int(study.finetuner(memory_gb=_MEMORY_GB)(study.cut, 1)[1].summary["batch_size"])
    yield study.compare(f"`finetune.memory_gb={_MEMORY_GB}`: batch {size}", study.finetuner(batch_size=size))
    shipped = ship(study.default, _FULL, setting.feed, setting.recipe.quantize)
    for trial in sweep_batch_sizes(shipped, setting.recipe.workload, ThroughputConfig(max_latency_ms=50)).trials:
        figures = {"samples per second": f"{trial.samples_per_second:.0f}", "latency": f"{trial.median_ms:.0f} ms"}
        yield "Serving batches of ResNet-18 at 2×, on one thread", {"batch": trial.batch_size} | figures


def compare_masking_before(data: Path) -> Lines:
    study = _Study(_ON_VIT, Setting(data, "vit"), steps=80)
    yield study.default_line()
    yield study.compare("`masked.mode=before`, pixels", study.masker(target="pixels"), study.finetuner())


def compare_masking_beside(data: Path) -> Lines:
    study = _Study(_ON_VIT, Setting(data, "vit"), steps=80)
    yield study.default_line()
    yield study.compare("`masked.mode=beside`, tokens", study.finetuner(MaskedConfig(mode="beside")))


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
