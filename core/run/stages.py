"""The stages of a run. Each takes just what its result depends on, which lets a pipeline cache it."""

from collections.abc import Callable
from pathlib import Path

import torch

from slimgate.core.base.errors import InputError
from slimgate.core.base.hardware import pick_device
from slimgate.core.base.journal import Journal
from slimgate.core.base.plugins import TASKS
from slimgate.core.base.progress import log
from slimgate.core.config.options import MaskedConfig
from slimgate.core.config.recipe import (
    FinetuneConfig,
    ImportanceConfig,
    ModelConfig,
    ProbeConfig,
    QuantizeConfig,
    Recipe,
    RefitConfig,
    SearchConfig,
    Target,
    TeacherTrainingConfig,
    Workload,
)
from slimgate.core.config.section import Count
from slimgate.core.config.settings import idle_settings
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.data.sources import index_data
from slimgate.core.distributed.launch import on_ranks
from slimgate.core.measure.benchmark import Benchmark, benchmark
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.latency_profile import LatencyProfile, make_probe
from slimgate.core.measure.timer import check_workload
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.feed import Feed, open_reader
from slimgate.core.models.inference import held_out_quality
from slimgate.core.models.source import TeacherSource, locate_teacher
from slimgate.core.models.task import Task, check_task
from slimgate.core.precision.selection import ship
from slimgate.core.pruning import search, student
from slimgate.core.pruning.checks import check_supported
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.refit import refit_if_better, refit_layers
from slimgate.core.pruning.solver import estimate_drop, lowest_budget, solve, tighten
from slimgate.core.pruning.student import GatedStudent
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.layers import has_batchnorm
from slimgate.core.structure.limits import Limits
from slimgate.core.toolbox.checks import check_files
from slimgate.core.toolbox.patch_recovery import recover
from slimgate.core.training import distill, supervised
from slimgate.core.training.loop import count_steps

_REASONS_SHOWN = 5
_TRIAL_STEPS_SHARE = 0.1


def fingerprint(
    recipe: Recipe, locate: Callable[[ModelConfig], TeacherSource] = locate_teacher
) -> tuple[TeacherSource, TrainingData, Split]:
    check_workload(recipe.workload)
    pick_device(recipe.device)
    source = locate(recipe.model)
    task = TASKS[source.architecture.task]
    check_task(recipe, source.architecture.task)
    for sentence in idle_settings(recipe, lambda: has_batchnorm(source.architecture.blueprint())):
        log.warning(sentence)
    check_files(recipe)
    labels = source.labels or ([] if source.weights and not source.headless else None)
    train, holdout, reporting = index_data(recipe.data, task, labels)
    settings = recipe.model_dump(include={"augment", "seed", "device", "effort"})
    exact = any(loop.mixed_precision == "off" for loop in (recipe.train_teacher, recipe.search, recipe.finetune))
    data = TrainingData(train=train, holdout=holdout, mixed_precision="off" if exact else "auto", **settings)
    if not data.classes and not task.labels_itself:
        if recipe.finetune.label_loss not in ("auto", 0):
            raise InputError("finetune.label_loss needs labels, but the data has none.")
        if source.headless:
            raise InputError(f"{recipe.model.id} has no classifier, and training one needs labels.")
    return source, data, reporting


def load_teacher(
    source: TeacherSource,
    data: TrainingData,
    reporting: Split,
    input_size: int | None,
    keep_all_classes: bool,
    train: bool | str,
) -> tuple[Bundle, bool]:
    task: Task = TASKS[source.architecture.task]
    teacher, untaught = task.load_teacher(source, data.classes, input_size, keep_all_classes, train, data.seed)
    check_supported(teacher)
    for name, reason in list(teacher.structure.left_whole.items())[:_REASONS_SHOWN]:
        log.info("Left whole: %s (%s).", name, reason)
    if (more := len(teacher.structure.left_whole) - _REASONS_SHOWN) > 0:
        log.info("So are %d more; `slimgate inspect` lists them.", more)
    if not data.classes and not task.labels_itself:
        log.info("The data has no labels, so the student is judged by its agreement with the teacher.")
    for split in (data.train, data.holdout, reporting):
        open_reader(split, teacher.spec, torch.device("cpu")).check()
    return teacher, untaught


def train_teacher(
    teacher: Bundle,
    needed: bool,
    pretrained: bool,
    data: TrainingData,
    config: TeacherTrainingConfig,
    checkpoint: Path | None = None,
) -> tuple[Bundle, Journal]:
    feed, journal = Feed(data, teacher), Journal(summary={"steps": 0})
    if needed:
        teacher, journal = supervised.train_teacher(teacher, feed, config, pretrained, checkpoint)
    elif not pretrained:
        log.warning("The teacher has random weights and is not trained, so only the timings mean anything.")
    feed.task.check_teacher(teacher, feed, trained_here=needed)
    journal.summary.update(held_out_quality(teacher, feed).holdout_figures())
    return teacher, journal


def choose_target(
    teacher: Bundle,
    data: TrainingData,
    profile: LatencyProfile,
    max_drop: float,
    importance: ImportanceConfig,
    refit: RefitConfig,
    finetune: FinetuneConfig,
    quantize: QuantizeConfig,
) -> Target:
    """The highest speed-up at which a trial cut keeps the limit. The real run trains longer: that is the margin."""
    feed, limits = Feed(data, teacher), Limits(teacher.structure, profile.pruning)
    damage, judge = score_units(teacher, feed, importance), Judge(teacher, feed)
    refitting = refit.model_copy(update={"rounds": min(1, refit.rounds)})
    finetuning = finetune.model_copy(update={"steps": int(_TRIAL_STEPS_SHARE * count_steps(finetune, feed))})

    def drop_at(budget: float) -> float:
        plan = solve(student.initial_logits(damage, profile.cost, budget, limits), profile.cost, budget, limits)
        trial, _ = distill.finetune(
            teacher, refit_layers(teacher, teacher.pruned(plan), feed, refitting), feed, finetuning
        )
        shipped = ship(trial, profile.precision, feed, quantize)
        drop = estimate_drop(judge.score_file(shipped, profile.workload.runtime, profile.workload.device))
        log.info("A trial at %.2f× loses %.1f points.", 1 / budget, drop)
        return drop

    unpruned = min(1.0, profile.cost(teacher.structure.fractions({})))
    budget = lowest_budget(drop_at, min(profile.floor, unpruned), unpruned, max_drop)
    if budget is None:
        log.info("No trial keeps the limit, so nothing is pruned.")
    return Target(speedup=1 / budget if budget else 1)


def build_gated_student(
    teacher: Bundle, data: TrainingData, profile: LatencyProfile, target: Target, config: ImportanceConfig
) -> GatedStudent:
    profile.check_reachable(target)
    return student.build_gated_student(teacher, Feed(data, teacher), profile, profile.budget(target), config)


@on_ranks
def lagrangian_train(
    gated: GatedStudent,
    data: TrainingData,
    profile: LatencyProfile,
    target: Target,
    config: SearchConfig,
    probes: ProbeConfig,
    checkpoint: Path | None = None,
) -> tuple[GatedStudent, Journal]:
    teacher = gated.bundle
    budget = profile.budget(target) / (1 + probes.margin)
    limits = Limits(teacher.structure, profile.pruning)
    probe = make_probe(teacher, profile, target) if probes.enabled else None
    return search.lagrangian_train(gated, Feed(data, teacher), budget, limits, config, probe, probes.every, checkpoint)


def export_pruned(
    teacher: Bundle,
    gated: GatedStudent,
    data: TrainingData,
    profile: LatencyProfile,
    target: Target,
    probes: ProbeConfig,
    config: RefitConfig,
) -> tuple[Bundle, Journal]:
    if not gated.logits:
        return teacher.pruned(teacher.structure.keep_all()), Journal()
    limits = Limits(teacher.structure, profile.pruning)
    probe = make_probe(teacher, profile, target) if probes.enabled else None
    plan, journal = tighten(gated.logits, gated.cost, profile.budget(target), limits, probe, probes)
    if teacher.structure.removes_nothing(plan):
        return teacher.pruned(plan), journal
    return refit_if_better(teacher, gated.bundle.pruned(plan), data, config, journal)


def benchmark_pruned(teacher: Bundle, pruned: Bundle, workload: Workload, pairs: Count) -> Benchmark:
    """What the cut alone has gained."""
    return benchmark(teacher, pruned, PrecisionPlan(name="fp32"), workload, pairs)


@on_ranks
def kd_finetune(
    teacher: Bundle,
    pruned: Bundle,
    data: TrainingData,
    config: FinetuneConfig,
    masked: MaskedConfig,
    checkpoint: Path | None = None,
) -> tuple[Bundle, Journal]:
    if masked.mode == "beside":
        return recover(teacher, pruned, Feed(data, teacher), config, masked, checkpoint)
    return distill.finetune(teacher, pruned, Feed(data, teacher), config, checkpoint)


def export_onnx(
    teacher: Bundle, model: Bundle, data: TrainingData, precision: PrecisionPlan, config: QuantizeConfig, device: str
) -> tuple[Bundle, Journal]:
    feed = Feed(data, teacher)
    shipped = ship(model, precision, feed, config)
    # In fp32, the parity check has shown that the file gives what the model does.
    scored = precision.name != "fp32" and Judge(teacher, feed).score_file(shipped, precision.runtime, device)
    return shipped, Journal(summary=scored.holdout_figures() if scored else {})
