"""The whole job in one call, with no cache and no tracking."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from torch import nn

from slimgate.core import stages
from slimgate.core.errors import InputError
from slimgate.core.evaluation import evaluate
from slimgate.core.export.quantize import PrecisionPlan
from slimgate.core.hardware import check_gpus
from slimgate.core.latency.benchmark import benchmark
from slimgate.core.latency.profile import profile_latency
from slimgate.core.latency.throughput import sweep_batch_sizes
from slimgate.core.option_checks import check_options, needs_checks
from slimgate.core.output import check_output, write_output
from slimgate.core.report import Report, build_report
from slimgate.core.settings import make_recipe
from slimgate.core.transformations import CUT, EXPORT, FINETUNE, MASKED, QAT, SPARSITY, TEACHER

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")


@dataclass(frozen=True)
class Result:
    model: nn.Module
    onnx: bytes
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
    seconds = {}

    def run(stage: Callable[Arguments, Output], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
        start = time.perf_counter()
        output = stage(*args, **kwargs)
        seconds[stage.__name__] = round(time.perf_counter() - start, 1)
        return output

    workload, finetune, histories = recipe.workload, recipe.finetune, {}
    source, training, reporting = run(stages.fingerprint, recipe)
    head = (workload.input_size, recipe.model.keep_all_classes, recipe.train_teacher.enabled)
    teacher, untaught = run(stages.load_teacher, source, training, reporting, *head)
    if needs_checks(recipe):
        run(check_options, teacher, training, recipe)
    teacher, histories[TEACHER] = run(
        stages.train_teacher, teacher, untaught, recipe.model.pretrained, training, recipe.train_teacher
    )
    wanted = (recipe.precision, recipe.target, workload, recipe.quantize, recipe.qat.enabled)
    plan, profile = run(stages.choose_precision, teacher, training, *wanted), None
    if recipe.plain.enabled:
        student, histories[CUT] = run(stages.prune_plain, teacher, training, recipe.plain, recipe.pruning, recipe.refit)
    else:
        profile = run(profile_latency, teacher, workload, plan, recipe.profile, recipe.pruning)
        goal, probes = recipe.target, recipe.probes
        if not goal.limits_latency:
            assert goal.max_drop is not None
            trials = (recipe.importance, recipe.refit, finetune, recipe.quantize)
            goal = run(stages.choose_target, teacher, training, profile, goal.max_drop, *trials)
        gated = run(stages.build_gated_student, teacher, training, profile, goal, recipe.importance)
        gated, _ = run(stages.lagrangian_train, gated, training, profile, goal, recipe.search, probes)
        student, histories[CUT] = run(
            stages.export_pruned, teacher, gated, training, profile, goal, probes, recipe.refit
        )
    cut_timing = run(benchmark, teacher, student, PrecisionPlan(name="fp32"), workload, recipe.benchmark.pairs)
    seconds["benchmark_pruned"] = seconds.pop("benchmark")

    if recipe.sparsity.enabled:
        student, histories[SPARSITY] = run(stages.sparsify, teacher, student, training, recipe.sparsity)
    if recipe.masked.mode == "before":
        student, histories[MASKED] = run(stages.recover_masked, teacher, student, training, finetune, recipe.masked)
    student, histories[FINETUNE] = run(stages.kd_finetune, teacher, student, training, finetune, masked=recipe.masked)
    if recipe.qat.enabled:
        rounding = (recipe.qat, plan, recipe.quantize)
        student, histories[QAT] = run(stages.train_quantized, teacher, student, training, finetune, *rounding)
    shipped, histories[EXPORT] = run(
        stages.export_onnx, teacher, student, training, plan, recipe.quantize, workload.device
    )
    timing = run(benchmark, teacher, shipped, plan, workload, recipe.benchmark.pairs)
    throughput = run(sweep_batch_sizes, shipped, workload, recipe.throughput) if recipe.throughput.enabled else None
    evaluation = run(evaluate, teacher, shipped, reporting, workload.device)

    report = build_report(recipe.target, shipped, plan, cut_timing, timing, evaluation, histories, profile, throughput)
    report = report.model_copy(update={"steps": dict.fromkeys(seconds, "ran"), "step_seconds": seconds})
    if folder:
        write_output(folder, shipped, report)
    assert shipped.onnx is not None
    return Result(shipped.model, shipped.onnx, report)
