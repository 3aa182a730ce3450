"""Time a stored bundle on this machine, or score it on other data. Neither needs the teacher."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from slimgate.core.base.errors import InputError
from slimgate.core.base.imports import is_lent
from slimgate.core.base.plugins import LLAMA_CPP, MODULE
from slimgate.core.base.progress import log, track
from slimgate.core.base.threads import following_free_cores
from slimgate.core.config.options import ThroughputConfig
from slimgate.core.config.recipe import Recipe, Target, Workload
from slimgate.core.config.settings import make_recipe
from slimgate.core.data.copies import without_seen
from slimgate.core.data.ranked_files import INDEXED
from slimgate.core.data.sources import index_for_scoring
from slimgate.core.feeding.feed import open_reader
from slimgate.core.measure.benchmark import Benchmark, benchmark
from slimgate.core.measure.evaluation import open_predictor, read_as_served
from slimgate.core.measure.throughput import Throughput, sweep_batch_sizes
from slimgate.core.measure.timer import check_workload
from slimgate.core.measure.written_texts import stored_quality
from slimgate.core.models.bundle import Bundle, ModelSpec, Stored
from slimgate.core.models.scores import Quality
from slimgate.core.precision.tune import tuned_full
from slimgate.core.reports.output import REPORT, read_report
from slimgate.core.reports.report import Report
from slimgate.core.reports.verdict import missed_latency
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.runtimes.tuning import Tuning
from slimgate.core.serving.graphs import GGUF
from slimgate.core.structure.form import Form
from slimgate.core.tasks.plugin import check_task

_TIMING_KEYS = (
    *(
        f"workload.{name}"
        for name in (
            "runtime",
            "device",
            "batch_size",
            "threads",
            "phase",
            "tensorrt",
            "cuda_graphs",
            "lengths",
            "percentile",
        )
    ),
    *("target.speedup", "target.latency_ms", "benchmark.pairs", "model.architecture"),
    *(f"throughput.{name}" for name in ThroughputConfig.model_fields),
)
_SCORING_KEYS = (
    *(
        f"data.{name}"
        for name in ("path", "max_damaged", "text_column", "pair_column", "label_column", "report_windows", "workers")
    ),
    "data.ignore_value",
    *(
        "data.args",
        "data.report_samples",
        "data.ignore",
        "data.max_rows",
        "workload.batch_size",
        "workload.device",
        "model.architecture",
        "model.task",
    ),
)
_REQUIRED_BUT_UNREAD = {"model": {"id": "stored"}, "data": {"path": "none"}, "target": {"max_drop": 0}}


class Timing(Benchmark):
    target: Target | None
    target_met: bool
    missed: list[str]
    throughput: Throughput | None


class Scores(Quality):
    samples: int  # For a language model, this counts windows.


def earlier_report(folder: Path) -> Report | None:
    """A bundle may travel without its report."""
    try:
        return read_report(folder) if (folder / REPORT).exists() else None
    except InputError as error:
        log.warning("%s The workload and the target are those that you set, or the defaults.", error)
        return None


@following_free_cores()
def benchmark_stored(folder: Path, settings: Mapping[str, Any]) -> Timing:
    """The teacher is the unpruned architecture with random weights, which take as long as trained ones."""
    recipe = _recipe(folder, {"target", "workload", "precision"}, settings, _TIMING_KEYS)
    check_workload(recipe.workload)
    shipped = Bundle.open_trusting(folder, recipe.model.architecture)
    check_task(recipe, shipped.spec.architecture.task)
    _check_runtime_reads(shipped, recipe.workload.runtime)
    teacher = _own_graph(shipped) if shipped.spec.architecture.is_graph else unpruned(shipped.spec)
    timing = benchmark(
        teacher,
        shipped,
        plan_like(shipped, tuned_full(teacher, recipe.workload), recipe.workload),
        recipe.workload,
        recipe.benchmark.pairs,
    )
    missed = missed_latency(recipe.target, shipped, timing)
    target = recipe.target.latency if recipe.target.limits_latency else None
    throughput = sweep_batch_sizes(shipped, recipe.workload, recipe.throughput) if recipe.throughput.enabled else None
    return Timing(**dict(timing), target=target, target_met=not missed, missed=missed, throughput=throughput)


def _check_runtime_reads(stored: Bundle | Stored, runtime: str) -> None:
    if bool(stored.gguf) != (runtime == LLAMA_CPP):
        kind = "GGUF" if stored.gguf else "ONNX"
        raise InputError(f"This bundle's file is in {kind}, and is not one for workload.runtime={runtime}.")
    find_runtime(runtime).check_installed()


def plan_like(shipped: Bundle, plan: PrecisionPlan, workload: Workload) -> PrecisionPlan:
    """The teacher gets the form that the file has, which may be that of another release."""
    own = Tuning.of(shipped.onnx) if shipped.onnx else plan.tuning
    tuning = plan.tuning.model_copy(update={"last_logits": own.last_logits}) if workload.device == "cuda" else own
    return plan.model_copy(update={"tuning": tuning, "baseline": tuning})


def _own_graph(shipped: Bundle) -> Bundle:
    """The weights of a bundle that was made of an ONNX file are that teacher's graph."""
    model = shipped.spec.architecture.build()
    model.load_state_dict(shipped.model.state_dict())
    return Bundle(model, shipped.spec.model_copy(update={"form": Form()}))


def unpruned(spec: ModelSpec) -> Bundle:
    model = spec.architecture.build()
    # Fresh norms are constant, often zero. They would fold into equal tensors, of which the export keeps one.
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter.detach().add_(0.1 * torch.rand_like(parameter))
    return Bundle(model, spec.model_copy(update={"plan": {}, "sparse": []}))


@following_free_cores()
def evaluate_stored(folder: Path, settings: Mapping[str, Any]) -> Scores:
    recipe = _recipe(folder, {"workload"}, settings, _SCORING_KEYS)
    stored: Stored | Bundle = Stored.open(folder)
    runtime, spec, trusted = recipe.workload.runtime, stored.spec, recipe.model.architecture
    if find_runtime(runtime).runs_module and spec.architecture.needs_trust and not trusted:
        log.warning("The ONNX file is scored. For %s, allow the module's import with model.architecture.", runtime)
        runtime = "onnxruntime"
    elif find_runtime(runtime).runs_module:
        stored = Bundle.open_trusting(folder, trusted)
    check_task(recipe, spec.architecture.task)
    _check_runtime_reads(stored, runtime)
    spec = _with_own_task(spec, recipe.model.task)
    split = without_seen(index_for_scoring(recipe.data, spec.task, spec.labels), stored.seen)
    if not stored.seen:
        log.warning("This bundle has no record of the samples that it was made with, so none of them is left out.")
    if all(sample.role == INDEXED for sample in split.samples):
        raise InputError(f"The model was made with every sample of {recipe.data.path}. Give data that it has not seen.")
    split, spec = spec.task.relabel(split, spec)
    if spec.task.writes_text:
        quality, samples = stored_quality(stored, split)
        return Scores(**dict(quality), samples=samples)
    reader = open_reader(split, spec, torch.device("cpu"))
    reader.check()
    predictor = open_predictor(stored, runtime, recipe.workload.device, recipe.workload.batch_size)
    read_as_served(reader, recipe.workload.batch_size, stored)
    with reader.batches(split.most_scored, recipe.workload.device) as batches:
        quality = spec.task.quality(((predictor(x.inputs), x.targets) for x in track(batches, "scoring")), spec.labels)
    return Scores(**dict(quality), samples=sum(map(len, batches.groups)))


def _with_own_task(spec: ModelSpec, path: str | None) -> ModelSpec:
    """A bundle makes slimgate import nothing that the user has not named."""
    stored = spec.architecture
    if path and (stored.task != MODULE or ":" not in path):
        raise InputError(f"This model does {stored.task}. model.task can only name the Task of a module of your own.")
    if stored.own_task and not path:
        known = "with an import path" if is_lent(stored.own_task) else f"as {stored.own_task}, if you trust that"
        raise InputError(f"This model was scored by a Task of your own. Name it in model.task, {known}.")
    return spec.model_copy(update={"architecture": stored.model_copy(update={"own_task": path})})


def _recipe(folder: Path, inherited: set[str], settings: Mapping[str, Any], allowed: tuple[str, ...]) -> Recipe:
    """What the bundle was made for, with the user's changes."""
    if unused := [key for key in settings if ".".join(key.split(".")[:2]) not in allowed]:
        raise InputError(f"{unused[0]} has no effect on a stored model. These keys have: {', '.join(allowed)}.")
    made_for = report.model_dump(include=inherited) if (report := earlier_report(folder)) else {}
    if (folder / GGUF).exists():
        made_for.setdefault("workload", {"runtime": LLAMA_CPP})
    return make_recipe(_REQUIRED_BUT_UNREAD | made_for, settings)
