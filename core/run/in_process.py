"""The whole job in one call, with no cache and no tracking."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from slimgate.core.base.errors import InputError, Withheld
from slimgate.core.base.hardware import check_gpus
from slimgate.core.config.settings import make_recipe
from slimgate.core.reports.output import check_output, write_output
from slimgate.core.reports.report import Report, build_report
from slimgate.core.run import stages
from slimgate.core.run.stage import Made
from slimgate.core.run.table import STAGES


@dataclass(frozen=True)
class Result:
    model: nn.Module
    onnx: bytes  # Over 2.1 GB this is the graph alone, and its weights are in `out`.
    report: Report


def compress(
    model: str | Path,
    data: str | Path,
    *,
    speedup: float | None = None,
    latency_ms: float | None = None,
    max_drop: float | None = None,
    precision: str = "auto",
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Result:
    """Compress `model` on `data`, and write the bundle and report to `out` if that is given.

    `settings` holds any other recipe keys, dotted: `{"workload.image_size": 160}`.
    A missed target is no error: read `result.report.target_met`.
    A machine that stays too busy to time on raises `Withheld`. A finished model is then in `out`, without a report.
    """
    target = {"speedup": speedup, "latency_ms": latency_ms, "max_drop": max_drop}
    base = {"model": {"id": str(model)}, "data": {"path": str(data)}, "target": target, "precision": precision}
    recipe = make_recipe(base, settings or {})
    if unused := [key for key in settings or {} if key.partition(".")[0] in ("tracking", "promotion")]:
        raise InputError(f"{unused[0]} is for the pipeline: compress tracks and promotes nothing.")
    check_gpus(recipe.device, recipe.most_gpus)
    folder = None if out is None else Path(out).expanduser()
    if folder:
        check_output(folder)
    start = time.perf_counter()
    made = Made(recipe, *stages.fingerprint(recipe))
    seconds = {"fingerprint": round(time.perf_counter() - start, 1)}
    for stage in (stage for stage in STAGES if stage.when(recipe)):
        start = time.perf_counter()
        try:
            stage.keep(stage.function(*stage.takes(recipe, made)), made)
        except Withheld:
            if folder and hasattr(made, "shipped"):  # There is no cache here, so the training would be lost.
                write_output(folder, made.shipped, None)
            raise
        seconds[stage.name] = round(time.perf_counter() - start, 1)
    measured = (made.pruned_timing, made.timing, made.evaluation, made.journals, made.profile, made.throughput)
    report = build_report(recipe.target, made.shipped, made.precision, *measured)
    report = report.model_copy(update={"steps": dict.fromkeys(seconds, "ran"), "step_seconds": seconds})
    if folder:
        write_output(folder, made.shipped, report)
    return Result(made.shipped.model, made.shipped.onnx.read_bytes(), report)
