"""Time a stored bundle on this machine, or score it on other data. Neither needs the teacher."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from slimgate.core.data.dataset import Split
from slimgate.core.models.feed import open_reader
from slimgate.core.data.sources import index_for_scoring
from slimgate.core.base.errors import InputError
from slimgate.core.measure.evaluation import onnx_predictor
from slimgate.core.models.bundle import Bundle, ModelSpec, Stored
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.measure.benchmark import Benchmark, benchmark
from slimgate.core.measure.timing import check_workload
from slimgate.core.measure.throughput import Throughput, sweep_batch_sizes
from slimgate.core.models.labels import Vocabulary, class_names
from slimgate.core.config.options import ThroughputConfig
from slimgate.core.reports.output import REPORT, read_report
from slimgate.core.base.progress import track
from slimgate.core.config.recipe import Recipe, Target
from slimgate.core.reports.report import Report, missed_latency
from slimgate.core.models.scores import Quality, measure_quality
from slimgate.core.config.settings import check_task, make_recipe

_TIMING_KEYS = (
    *(
        f"workload.{name}"
        for name in ("runtime", "device", "batch_size", "threads", "phase", "tensorrt", "cuda_graphs")
    ),
    *("target.speedup", "target.latency_ms", "benchmark.pairs", "model.architecture"),
    *(f"throughput.{name}" for name in ThroughputConfig.model_fields),
)
_SCORING_KEYS = (
    *(
        f"data.{name}"
        for name in ("path", "max_damaged", "text_column", "pair_column", "label_column", "report_windows")
    ),
    "workload.device",
)
_REQUIRED_BUT_UNREAD = {"model": {"id": "stored"}, "data": {"path": "none"}, "target": {"max_drop": 0}}


class Timing(Benchmark):
    target: Target | None
    target_met: bool
    missed: list[str]
    throughput: Throughput | None


class Scores(Quality):
    samples: int  # For a language model, windows.


def earlier_report(folder: Path) -> Report | None:
    """A bundle may travel without its report."""
    return read_report(folder) if (folder / REPORT).exists() else None


def benchmark_stored(folder: Path, settings: Mapping[str, Any]) -> Timing:
    """The teacher is the unpruned architecture with random weights, which take as long as trained ones."""
    recipe = _recipe(folder, {"target", "workload", "precision"}, settings, _TIMING_KEYS)
    check_workload(recipe.workload)
    shipped = Bundle.open_trusting(folder, recipe.model.architecture)
    check_task(recipe, shipped.spec.architecture.task)
    teacher = _unpruned(shipped.spec)
    timing = benchmark(teacher, shipped, PrecisionPlan(name="fp32"), recipe.workload, recipe.benchmark.pairs)
    missed = missed_latency(recipe.target, shipped, timing)
    target = recipe.target.latency if recipe.target.limits_latency else None
    throughput = sweep_batch_sizes(shipped, recipe.workload, recipe.throughput) if recipe.throughput.enabled else None
    return Timing(**dict(timing), target=target, target_met=not missed, missed=missed, throughput=throughput)


def _unpruned(spec: ModelSpec) -> Bundle:
    model = spec.architecture.build()
    # Fresh norms are constant, often zero. They would fold into equal tensors, of which the export keeps one.
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter.detach().add_(0.1 * torch.rand_like(parameter))
    return Bundle(model, spec.model_copy(update={"plan": {}, "sparse": []}))


def evaluate_stored(folder: Path, settings: Mapping[str, Any]) -> Scores:
    recipe, stored = _recipe(folder, {"workload"}, settings, _SCORING_KEYS), Stored.open(folder)
    spec = stored.spec.model_copy(update={"labels": class_names(stored.spec.labels)})
    check_task(recipe, spec.architecture.task)
    split = index_for_scoring(recipe.data, spec.architecture.task, spec.labels)
    reader = open_reader(split if spec.generates else _with_labels_of(spec, split), spec, torch.device("cpu"))
    reader.check()
    predictor, batches = onnx_predictor(stored, recipe.workload.device), reader.batches(split.most_scored)
    quality = measure_quality(((predictor(x.inputs), x.targets) for x in track(batches, "scoring")), spec.labels)
    return Scores(**dict(quality), samples=sum(map(len, batches.groups)))


def _recipe(folder: Path, inherited: set[str], settings: Mapping[str, Any], allowed: tuple[str, ...]) -> Recipe:
    """What the bundle was made for, with the user's changes."""
    if unused := [key for key in settings if key not in allowed]:
        raise InputError(f"{unused[0]} has no effect on a stored model. These keys have: {', '.join(allowed)}.")
    made_for = report.model_dump(include=inherited) if (report := earlier_report(folder)) else {}
    return make_recipe(_REQUIRED_BUT_UNREAD | made_for, settings)


def _with_labels_of(spec: ModelSpec, split: Split) -> Split:
    classes = sorted({sample.label for sample in split.samples if sample.label is not None})
    if not classes:
        raise InputError(f"{split.root} has no labels, and a bundle has no teacher to agree with.")
    outputs = Vocabulary.of(spec.labels, len(spec.labels), True, spec.architecture.task).match(classes)
    if unknown := [name for name in classes if name not in outputs]:
        raise InputError(
            f"The model has no output for {', '.join(unknown[:10])}. It knows {', '.join(spec.labels[:10])}."
        )
    samples = [sample._replace(label=spec.labels[outputs[str(sample.label)]]) for sample in split.samples]
    return split.model_copy(update={"samples": samples})
