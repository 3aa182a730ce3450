"""The whole job in one call, with no cache and no tracking."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.errors import InputError, Withheld
from slimgate.core.base.hardware import check_gpus
from slimgate.core.base.imports import is_lent, lend, names_code
from slimgate.core.base.secrets import redacting_errors
from slimgate.core.base.threads import following_free_cores
from slimgate.core.config.recipe import Recipe
from slimgate.core.config.settings import make_recipe
from slimgate.core.data.own_data import by_split
from slimgate.core.models.scores import AGREEMENT
from slimgate.core.reports.origin import with_origin
from slimgate.core.reports.output import check_output, write_output
from slimgate.core.reports.pick import what_ships
from slimgate.core.reports.report import Report
from slimgate.core.reports.verdict import build_report
from slimgate.core.reports.wording import with_next_step
from slimgate.core.run import stages
from slimgate.core.run.stage import Made
from slimgate.core.run.table import STAGES
from slimgate.core.tasks.own import Task


@dataclass(frozen=True)
class Result:
    model: nn.Module
    onnx: bytes  # Over 2.1 GB this is the graph alone, and its weights are in `out`.
    report: Report
    further_graphs: dict[str, bytes]  # By name, such as the encoder of a model whose `onnx` is its decoder.
    gguf: bytes = b""  # A model for llama.cpp is here. Then `onnx` is empty.


def compress(
    model: str | Path | nn.Module,
    data: Any,
    *,
    speedup: float | None = None,
    latency_ms: float | None = None,
    max_drop: float | None = None,
    precision: str = "auto",
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    metric: Callable[[Any, Any], float] | None = None,
    loss: Callable[[Any, Any], torch.Tensor] | None = None,
    task: Task | None = None,
) -> Result:
    """Compress `model` on `data`, and write the bundle and report to `out` if that is given.

    `data` is a path, or a Dataset, a DataLoader or tensors. Those go with a `metric` and a `loss`, or a whole `task`.
    `settings` holds any other recipe keys, dotted: `{"workload.image_size": 160}`.
    A missed target is no error: read `result.report.target_met`.
    A machine that stays too busy to time on raises `Withheld`. A finished model is then in `out`, without a report.
    """
    target = {"speedup": speedup, "latency_ms": latency_ms, "max_drop": max_drop}
    if unused := [key for key in settings or {} if key.partition(".")[0] in ("tracking", "promotion")]:
        raise InputError(f"{unused[0]} is for the pipeline: compress tracks and promotes nothing.")
    task = _own_task(task, metric, loss)
    if isinstance(data, str | os.PathLike) and not names_code(str(data)):
        if task:
            raise InputError("metric, loss and task go with a Dataset, a DataLoader or tensors, and not with files.")
        if hasattr(model, "save_pretrained"):
            raise InputError("Files need this model's tokenizer or image processor. Save both, and give their folder.")
    if not isinstance(model, str | os.PathLike | nn.Module):
        raise InputError(f"The model is a {type(model).__name__}. Give its name, its path or an nn.Module.")
    with ExitStack() as lent:
        named = {
            "model": {
                "id": lent.enter_context(lend(model)) if isinstance(model, nn.Module) else str(model),
                "task": task and lent.enter_context(lend(task)),
            },
            "data": {
                "path": str(data) if isinstance(data, str | os.PathLike) else lent.enter_context(lend(by_split(data)))
            },
        }
        return _run(make_recipe(named | {"target": target, "precision": precision}, settings or {}), out)


def _own_task(task: Task | None, metric: Callable[..., Any] | None, loss: Callable[..., Any] | None) -> Task | None:
    if task and (metric or loss):
        raise InputError("A task has its own score and loss, so metric and loss cannot be given beside it.")
    if metric or loss:
        name = getattr(metric, "__name__", "")
        vars(task := Task()).update({key: given for key, given in {"score": metric, "loss": loss}.items() if given})
        task.metric = name if name.isidentifier() and name != AGREEMENT else Task.metric
    return task


@redacting_errors()
@following_free_cores()
def _run(recipe: Recipe, out: str | Path | None) -> Result:
    if recipe.most_gpus > 1 and any(map(is_lent, (recipe.model.id, recipe.data.path, recipe.model.task or ""))):
        raise InputError("Several GPUs need the model, the data and the task by import path, and not as objects.")
    check_gpus(recipe.device, recipe.most_gpus)
    folder = None if out is None else Path(out).expanduser()
    if folder:
        check_output(folder, recipe.pruning.uniform)
    start = time.perf_counter()
    made = Made(recipe, *stages.fingerprint(recipe))
    seconds = {"fingerprint": round(time.perf_counter() - start, 1)}
    for stage in (stage for stage in STAGES if stage.when(recipe)):
        start = time.perf_counter()
        try:
            stage.keep(stage.function(**stage.takes(recipe, made)), made)
        except Withheld:
            if folder and hasattr(made, "shipped"):  # There is no cache here, so the training would be lost.
                write_output(folder, made.shipped, None)
            raise
        seconds[stage.name] = round(time.perf_counter() - start, 1)
    measured = (made.pruned_timing, made.timing, made.evaluation, made.journals, made.profile, made.throughput)
    report = build_report(recipe.target, made.shipped, made.precision, *measured, made.pick)
    report = report.model_copy(update={"steps": dict.fromkeys(seconds, "ran"), "step_seconds": seconds})
    report = with_next_step(with_origin(report, recipe, made.source, made.data, made.reporting))
    shipped = what_ships(made.shipped, made.pick)
    if folder:
        write_output(folder, shipped, report)
    if shipped.gguf:
        return Result(shipped.for_callers(), b"", report, {}, shipped.gguf.read_bytes())
    assert shipped.onnx is not None
    further = {name: file.read_bytes() for name, file in shipped.onnx.beside.items()}
    return Result(shipped.for_callers(), shipped.onnx.read_bytes(), report, further)
