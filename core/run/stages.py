"""The stages of a run. Each takes just what its result depends on, which lets a pipeline cache it."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from slimgate.core.base.clock import Clock
from slimgate.core.base.errors import InputError
from slimgate.core.base.hardware import pick_device
from slimgate.core.base.imports import names_code
from slimgate.core.base.journal import Journal
from slimgate.core.base.plugins import MODULE, TASKS
from slimgate.core.base.progress import log
from slimgate.core.config.loops import FinetuneConfig, TeacherTrainingConfig
from slimgate.core.config.options import MaskedConfig
from slimgate.core.config.recipe import Exporter, QuantizeConfig, Recipe, Workload
from slimgate.core.config.section import Count
from slimgate.core.config.settings import flatten
from slimgate.core.config.unused import warn_of_unused_keys
from slimgate.core.data.copies import seen_in
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.data.sources import index_data
from slimgate.core.distributed.launch import on_ranks
from slimgate.core.feeding.feed import Feed, open_reader
from slimgate.core.feeding.inference import held_out_quality
from slimgate.core.measure.benchmark import Benchmark, benchmark
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.timer import check_workload
from slimgate.core.measure.written_texts import held_out_part, teacher_quality, with_timed_sizes
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.memory_needs import check_training_memory
from slimgate.core.models.source import TeacherSource, locate_teacher
from slimgate.core.precision.shipping import forget_rounding, ship
from slimgate.core.pruning.checks import check_supported
from slimgate.core.pruning.planner import NEGLIGIBLE
from slimgate.core.reference.check import compare_with_library
from slimgate.core.run.reading import describe_reading
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.structure.layers import has_batchnorm
from slimgate.core.tasks.plugin import TeacherOptions, check_task
from slimgate.core.toolbox.checks import check_files
from slimgate.core.toolbox.patch_recovery import recover
from slimgate.core.training import distill, supervised
from slimgate.core.training.sharded import ShardedDistillation, is_sharded

_REASONS_SHOWN = 5
_LENGTHS_KEPT = 201
_FOR_PYTORCH = (
    *("train_teacher.", "profile.", "pruning.", "importance.", "search.", "refit.", "finetune."),
    *("plain.", "sparsity.", "masked.", "qat.", "exporter"),
)


def fingerprint(recipe: Recipe) -> tuple[TeacherSource, TrainingData, Split]:
    clock = Clock(budget=recipe.time_budget, started=time.time()) if recipe.time_budget else None
    check_workload(recipe.workload)
    pick_device(recipe.device)
    model, path = recipe.model, recipe.data.path
    if not model.task and names_code(path) and not any(path in TASKS[name].built_in for name in TASKS.names()):
        model = model.model_copy(update={"task": MODULE})
    source = locate_teacher(model)
    if not (model.task or model.pooling) and (
        better := TASKS[source.architecture.task].better_for(source, recipe.data)
    ):
        log.info("With this data the model's task is %s. model.task names another.", better)
        source = locate_teacher(model.model_copy(update={"task": better}))
    task = source.architecture.plugin()
    check_task(recipe, source.architecture.task)
    if is_graph := source.architecture.is_graph:
        _check_needs_no_training(recipe)
    warn_of_unused_keys(recipe, lambda: has_batchnorm(source.architecture.blueprint()))
    check_files(recipe)
    labels = source.labels or ([] if source.is_trained and not source.headless else None)
    train, holdout, reporting = index_data(recipe.data, task, labels)
    settings = recipe.model_dump(include={"augment", "seed", "device", "effort"})
    settings["clock"] = clock
    settings["unlike_text"] = bool(task.unlike_share) and not (recipe.data.only_similar_text or is_graph)
    settings["teacher_chats"] = not recipe.data.only_similar_text and task.lacks_chats(source, train)
    settings["shortcuts_only"] = is_graph
    exact = any(loop.mixed_precision == "off" for loop in (recipe.train_teacher, recipe.search, recipe.finetune))
    data = TrainingData(train=train, holdout=holdout, mixed_precision="off" if exact else "auto", **settings)
    for line in describe_reading(source.architecture.task, data, reporting):
        log.info("%s", line)
    if not task.learns_labels(data):
        if recipe.finetune.label_loss not in ("auto", 0):
            lack = (
                "a loss, but none is given"
                if model.task == MODULE or task.own_task
                else "labels, but the data has none"
            )
            raise InputError(f"finetune.label_loss needs {lack}.")
        if source.headless:
            raise InputError(f"{recipe.model.id} has no classifier, and training one needs labels.")
        if source.adapter and task.variants and not (model.task or source.architecture.args.get("problem_type")):
            readings = [source.architecture.task, task.variants["multi-label"], task.variants["regression"]]
            raise InputError(
                "An adapter does not store what its head is for, and the data has no labels to show it. "
                f"Set model.task to one of {', '.join(readings)}."
            )
    return source, data, reporting


def _check_needs_no_training(recipe: Recipe) -> None:
    """Refuses the settings that could do nothing for a teacher in ONNX."""
    needing = [key for key in flatten(recipe.model_dump(exclude_defaults=True)) if key.startswith(_FOR_PYTORCH)]
    if find_runtime(recipe.workload.runtime).runs_module:
        needing.append(f"workload.runtime={recipe.workload.runtime}")
    if needing:
        raise InputError(f"{needing[0]} needs a PyTorch model, and {recipe.model.id} is an ONNX file.")


def load_teacher(
    source: TeacherSource,
    data: TrainingData,
    reporting: Split,
    input_size: int | None,
    keep_all_classes: bool,
    train: bool | str,
    lengths: str = "fixed",
    runtime: str = "onnxruntime",
) -> tuple[Bundle, bool]:
    task = source.architecture.plugin()
    options = TeacherOptions(task.classes(data), input_size, keep_all_classes, train, data.seed)
    teacher, untaught = task.teacher_for(source, data, options)
    teacher = check_supported(teacher.spec.task.fitted(teacher, data, reporting), runtime)
    for name, reason in list(teacher.structure.left_whole.items())[:_REASONS_SHOWN]:
        log.info("Left whole: %s (%s).", name, reason)
    if (more := len(teacher.structure.left_whole) - _REASONS_SHOWN) > 0:
        log.info("So are %d more; `slimgate inspect` lists them.", more)
    if not teacher.spec.task.has_truth(reporting):
        log.info("The data has no labels, so the student is judged by its agreement with the teacher.")
    for split in (data.train, data.holdout, reporting):
        open_reader(split, teacher.spec, torch.device("cpu")).check()
    compare_with_library(
        source, teacher, data.train, untaught=untaught, resized=input_size is not None, runtime=runtime
    )
    if teacher.spec.task.writes_text:
        return with_timed_sizes(teacher, data), untaught
    return _with_lengths(teacher, data) if lengths == "data" else teacher, untaught


def _with_lengths(teacher: Bundle, data: TrainingData) -> Bundle:
    found = open_reader(data.train, teacher.spec, torch.device("cpu")).lengths()
    lengths = np.quantile(found, np.linspace(0, 1, _LENGTHS_KEPT), method="nearest").tolist()
    log.info(
        "Texts are timed at their own lengths: %d tokens in the middle, and up to %d.", np.median(found), max(found)
    )
    preprocessing = teacher.spec.preprocessing.model_copy(update={"lengths": lengths})
    return Bundle(teacher.model, teacher.spec.model_copy(update={"preprocessing": preprocessing}))


def train_teacher(
    teacher: Bundle,
    needed: bool,
    pretrained: bool,
    data: TrainingData,
    config: TeacherTrainingConfig,
    checkpoint: Path | None = None,
) -> tuple[Bundle, Journal]:
    feed, journal = Feed(data, teacher, labelled_only=True), Journal(summary={"steps": 0})
    if needed:
        check_training_memory(teacher.model, feed.device)
        teacher, journal = supervised.train_teacher(teacher, feed, config, pretrained, checkpoint)
    elif not pretrained:
        log.warning("The teacher has random weights and is not trained, so only the timings mean anything.")
    feed.task.check_teacher(teacher, feed, trained_here=needed)
    if feed.task.writes_text:
        quality = teacher_quality(teacher, held_out_part(teacher, data))
        log.info("On held-out data the teacher has %s.", quality.scores_in_words())
    else:
        quality = held_out_quality(teacher, feed)
    journal.summary.update(quality.holdout_figures())
    return teacher, journal


def benchmark_pruned(teacher: Bundle, pruned: Bundle, workload: Workload, pairs: Count) -> Benchmark:
    """What the cut alone has gained."""
    return benchmark(teacher, pruned, PrecisionPlan.full(workload, teacher), workload, pairs)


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
    if data.shortcuts_only:
        return pruned, Journal(summary={"steps": 0})
    feed = Feed(data, teacher)
    near_enough = feed.task.untrained_divergence if feed.device.type == "cpu" else 0.0
    near_enough = max(near_enough, NEGLIGIBLE if pruned.spec.form else 0.0)
    if near_enough and config.has_automatic_length and not pruned.is_whole:
        start = Judge(teacher, feed)(pruned.working_copy(feed.device))
        if start.kl < near_enough:
            log.info("The student is only %.4f from the teacher in KL, so it is not trained.", start.kl)
            return pruned, Journal(summary={"steps": 0, **start.holdout_figures()})
    kind = ShardedDistillation if is_sharded(pruned, feed, config) else distill.Distillation
    return distill.finetune(teacher, pruned, feed, config, checkpoint, kind)


def export_onnx(
    teacher: Bundle,
    model: Bundle,
    data: TrainingData,
    precision: PrecisionPlan,
    config: QuantizeConfig,
    device: str,
    exporter: Exporter = "auto",
    stock: bool = False,
) -> tuple[Bundle, Journal]:
    feed = Feed(data, teacher)
    shipped = ship(model, precision, feed, config, exporter)
    forget_rounding()
    spec = shipped.spec.model_copy(update={"stock": stock, "device": device})
    shipped = replace(shipped, spec=spec, seen=seen_in([data.train, data.holdout], bytes.fromhex(data.seen_before)))
    # In fp32, the parity check has shown that the file gives what the model does.
    if precision.is_exact and not feed.task.writes_text:
        return shipped, Journal()
    scored = Judge(teacher, feed).score_file(shipped, precision.runtime, device)
    return shipped, Journal(summary=scored.holdout_figures())
