from zenml import pipeline
from zenml.enums import ExecutionMode

from slimgate import steps
from slimgate.core.recipe import Recipe, Target


@pipeline(name="slimgate", execution_mode=ExecutionMode.FAIL_FAST)
def compression_pipeline(recipe: Recipe, mlflow_run_id: str | None = None) -> None:
    workload, probes = recipe.workload, recipe.probes
    source, data, reporting, code, hardware = steps.fingerprint(recipe)
    loaded, needs_training = steps.load_teacher(
        source, data, reporting, workload.input_size, recipe.model.keep_all_classes, recipe.train_teacher.enabled, code
    )
    teacher, teacher_history = steps.train_teacher(
        loaded, needs_training, recipe.model.pretrained, data, recipe.train_teacher, code
    )
    # The target has a say only in `auto`, so runs at one named precision share this step.
    aim = recipe.target if recipe.precision == "auto" else Target(speedup=1)
    precision = steps.choose_precision(teacher, data, recipe.precision, aim, workload, recipe.quantize, code, hardware)
    profile = steps.profile_latency(teacher, workload, precision, recipe.profile, recipe.pruning, code, hardware)
    if recipe.target.limits_latency:
        target = recipe.target.latency
    else:
        trials = (recipe.importance, recipe.refit, recipe.finetune, recipe.quantize)
        target = steps.choose_target(teacher, data, profile, recipe.target.max_drop, *trials, code)

    gated = steps.build_gated_student(teacher, data, profile, target, recipe.importance, code)
    gated, search_history = steps.lagrangian_train(gated, data, profile, target, recipe.search, probes, code)
    pruned, pruning_history = steps.export_pruned(teacher, gated, data, profile, target, probes, recipe.refit, code)

    # `after` keeps other work off the machine while a benchmark runs.
    pruned_timing = steps.benchmark(teacher, pruned, profile, recipe.benchmark, code, hardware, id="benchmark_pruned")
    student, finetune_history = steps.kd_finetune(
        teacher, pruned, data, recipe.finetune, code, after="benchmark_pruned"
    )
    shipped = steps.export_onnx(teacher, student, data, precision, recipe.quantize, code, hardware)
    timing = steps.benchmark(teacher, shipped, profile, recipe.benchmark, code, hardware, id="benchmark")
    evaluation = steps.evaluate(teacher, shipped, reporting, workload.device, code, hardware, after="benchmark")

    histories = (teacher_history, search_history, pruning_history, finetune_history)
    measured = (profile, pruned_timing, timing, evaluation, *histories)
    report = steps.publish(recipe, shipped, *measured, source, data, reporting, code, mlflow_run_id)
    steps.promote(recipe, report, teacher, reporting, code)
