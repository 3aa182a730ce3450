from typing import Any

from zenml import pipeline
from zenml.enums import ExecutionMode

from slimgate import steps
from slimgate.core.export.quantize import PrecisionPlan
from slimgate.core.option_checks import needs_checks
from slimgate.core.recipe import Recipe, Target

# Spelled out, because the default is that of the machine which submits, and would be in the cache key.
_FULL = PrecisionPlan(name="fp32", levels=127)


@pipeline(name="slimgate", execution_mode=ExecutionMode.FAIL_FAST)
def compression_pipeline(recipe: Recipe, mlflow_run_id: str | None = None) -> None:
    workload = recipe.workload
    made: dict[str, Any] = {}  # What `publish` takes by name.
    source, data, reporting, code, hardware = steps.fingerprint(recipe)
    loaded, needs_training = steps.load_teacher(
        source, data, reporting, workload.input_size, recipe.model.keep_all_classes, recipe.train_teacher.enabled, code
    )
    checked = steps.check_options(loaded, data, recipe, code) if needs_checks(recipe) else ()
    files = dict(zip(("plain", "sparsity", "masked"), checked, strict=False))
    teaching = (loaded, needs_training, recipe.model.pretrained, data, recipe.train_teacher, code)
    teacher, made["teacher_history"] = steps.train_teacher(*teaching, after=["check_options"] if files else [])
    # The target has a say only in `auto`, so runs at one named precision share this step.
    aim = recipe.target if recipe.precision == "auto" else Target(speedup=1)
    precision = steps.choose_precision(
        teacher, data, recipe.precision, aim, workload, recipe.quantize, code, hardware, recipe.qat.enabled
    )
    if recipe.plain.enabled:
        cutting = (recipe.plain, recipe.pruning, recipe.refit, code, files["plain"] if recipe.plain.scores else None)
        student, made["pruning_history"] = steps.prune_plain(teacher, data, *cutting, after="choose_precision")
    else:
        student = _cut_to_target(recipe, teacher, data, precision, code, hardware, made)

    # `after` keeps other work off the machine while a benchmark runs.
    timed = (workload, recipe.benchmark, code, hardware)
    pruned_timing = steps.benchmark(teacher, student, _FULL, *timed, id="benchmark_pruned")
    student = _recover(recipe, teacher, student, data, precision, code, files, made)
    shipped, made["export_history"] = steps.export_onnx(
        teacher, student, data, precision, recipe.quantize, code, hardware, workload.device
    )
    timing = steps.benchmark(teacher, shipped, precision, *timed, id="benchmark")
    evaluation = steps.evaluate(teacher, shipped, reporting, workload.device, code, hardware, after="benchmark")
    if recipe.throughput.enabled:
        made["throughput"] = steps.sweep_batch_sizes(
            shipped, workload, recipe.throughput, code, hardware, after="evaluate"
        )

    measured = (precision, pruned_timing, timing, evaluation)
    report = steps.publish(
        recipe, shipped, *measured, source, data, reporting, code, mlflow_run_id=mlflow_run_id, **made
    )
    steps.promote(recipe, report, teacher, reporting, code)


def _cut_to_target(
    recipe: Recipe, teacher: Any, data: Any, precision: Any, code: Any, hardware: Any, made: dict[str, Any]
) -> Any:
    profile = made["profile"] = steps.profile_latency(
        teacher, recipe.workload, precision, recipe.profile, recipe.pruning, code, hardware
    )
    if recipe.target.limits_latency:
        target = recipe.target.latency
    else:
        trials = (recipe.importance, recipe.refit, recipe.finetune, recipe.quantize)
        target = steps.choose_target(teacher, data, profile, recipe.target.max_drop, *trials, code)
    aimed = (data, profile, target)
    gated = steps.build_gated_student(teacher, *aimed, recipe.importance, code)
    gated, made["search_history"] = steps.lagrangian_train(gated, *aimed, recipe.search, recipe.probes, code)
    pruned, made["pruning_history"] = steps.export_pruned(teacher, gated, *aimed, recipe.probes, recipe.refit, code)
    return pruned


def _recover(
    recipe: Recipe,
    teacher: Any,
    student: Any,
    data: Any,
    precision: Any,
    code: Any,
    files: dict[str, Any],
    made: dict[str, Any],
) -> Any:
    finetune, masked, after = recipe.finetune, recipe.masked, "benchmark_pruned"
    if recipe.sparsity.enabled:
        scores = files["sparsity"] if recipe.sparsity.scores else None
        student, made["sparsity_history"] = steps.sparsify(
            teacher, student, data, recipe.sparsity, code, scores, after=after
        )
    if masked.mode == "before":
        masking = (finetune.lasting(masked.steps), masked, code, files["masked"])
        student, made["masked_history"] = steps.recover_masked(teacher, student, data, *masking, after=after)
    beside = (masked, files["masked"]) if masked.mode == "beside" else ()
    student, made["finetune_history"] = steps.kd_finetune(teacher, student, data, finetune, code, *beside, after=after)
    if recipe.qat.enabled:
        rounding = (finetune, recipe.qat, precision, recipe.quantize, code)
        student, made["qat_history"] = steps.train_quantized(teacher, student, data, *rounding)
    return student
