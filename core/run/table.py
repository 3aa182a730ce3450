"""The order of the stages, and what each is given. `compress` calls them, and the pipeline makes a step of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, Protocol, TypeVar

from slimgate.core.run import stages
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.models.bundle import Bundle
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.base.journal import Journal
from slimgate.core.measure.benchmark import Benchmark, benchmark
from slimgate.core.measure.latency_profile import LatencyProfile, profile_latency
from slimgate.core.measure.throughput import Throughput, sweep_batch_sizes
from slimgate.core.models.source import TeacherSource
from slimgate.core.toolbox.checks import check_options
from slimgate.core.config.options import MaskedConfig
from slimgate.core.config.recipe import Recipe, Target
from slimgate.core.models.scores import Evaluation
from slimgate.core.reports.transformations import CUT, EXPORT, FINETUNE, MASKED, QAT, SEARCH, SPARSITY, TEACHER

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")


class Run(Protocol):
    """In a pipeline it gives placeholders, so the wiring may branch on the recipe but never on an output."""

    def __call__(
        self, stage: Callable[Arguments, Output], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Output: ...


@dataclass(frozen=True)
class Outputs:
    teacher: Bundle
    shipped: Bundle
    precision: PrecisionPlan
    pruned_timing: Benchmark
    timing: Benchmark
    evaluation: Evaluation
    journals: dict[str, Journal]
    profile: LatencyProfile | None
    throughput: Throughput | None


def run_stages(run: Run, recipe: Recipe, source: TeacherSource, data: TrainingData, reporting: Split) -> Outputs:
    """All that follows `stages.fingerprint`."""
    model, workload, pairs = recipe.model, recipe.workload, recipe.benchmark.pairs
    journals: dict[str, Journal] = {}

    head = (workload.input_size, model.keep_all_classes, recipe.train_teacher.enabled)
    teacher, untaught = run(stages.load_teacher, source, data, reporting, *head)
    if recipe.masked.enabled or recipe.files:
        run(check_options, teacher, data, recipe)
    teacher, journals[TEACHER] = run(
        stages.train_teacher, teacher, untaught, model.pretrained, data, recipe.train_teacher
    )

    # The target has a say only in `auto`, so runs at one named precision share this stage.
    aim = recipe.target if recipe.precision == "auto" else Target(speedup=1)
    precision = run(
        stages.choose_precision, teacher, data, recipe.precision, aim, workload, recipe.quantize, recipe.qat.enabled
    )

    if recipe.plain.enabled:
        profile = None
        student, journals[CUT] = run(stages.prune_plain, teacher, data, recipe.plain, recipe.pruning, recipe.refit)
    else:
        profile = run(profile_latency, teacher, workload, precision, recipe.profile, recipe.pruning)
        student, journals[SEARCH], journals[CUT] = _cut_to_target(run, recipe, teacher, data, profile)
    pruned_timing = run(stages.benchmark_pruned, teacher, student, workload, pairs)

    student, recovery = _recover(run, recipe, teacher, student, data, precision)
    shipped, journals[EXPORT] = run(
        stages.export_onnx, teacher, student, data, precision, recipe.quantize, workload.device
    )
    evaluation = run(evaluate, teacher, shipped, reporting, workload.device)
    timing = run(benchmark, teacher, shipped, precision, workload, pairs)
    throughput = run(sweep_batch_sizes, shipped, workload, recipe.throughput) if recipe.throughput.enabled else None
    return Outputs(
        teacher, shipped, precision, pruned_timing, timing, evaluation, journals | recovery, profile, throughput
    )


def _cut_to_target(
    run: Run, recipe: Recipe, teacher: Bundle, data: TrainingData, profile: LatencyProfile
) -> tuple[Bundle, Journal, Journal]:
    if recipe.target.limits_latency:
        target = recipe.target.latency
    else:
        assert recipe.target.max_drop is not None
        trials = (recipe.importance, recipe.refit, recipe.finetune, recipe.quantize)
        target = run(stages.choose_target, teacher, data, profile, recipe.target.max_drop, *trials)
    gated = run(stages.build_gated_student, teacher, data, profile, target, recipe.importance)
    gated, searched = run(stages.lagrangian_train, gated, data, profile, target, recipe.search, recipe.probes)
    student, cut = run(stages.export_pruned, teacher, gated, data, profile, target, recipe.probes, recipe.refit)
    return student, searched, cut


def _recover(
    run: Run, recipe: Recipe, teacher: Bundle, student: Bundle, data: TrainingData, precision: PrecisionPlan
) -> tuple[Bundle, dict[str, Journal]]:
    finetune, masked, journals = recipe.finetune, recipe.masked, {}
    if recipe.sparsity.enabled:
        student, journals[SPARSITY] = run(stages.sparsify, teacher, student, data, recipe.sparsity)
    if masked.mode == "before":
        # Without the fine-tune's own steps, which would otherwise be in the cache key.
        training = finetune.lasting(masked.steps)
        student, journals[MASKED] = run(stages.recover_masked, teacher, student, data, training, masked)
    beside = masked if masked.mode == "beside" else MaskedConfig()
    student, journals[FINETUNE] = run(stages.kd_finetune, teacher, student, data, finetune, beside)
    if recipe.qat.enabled:
        student, journals[QAT] = run(
            stages.train_quantized, teacher, student, data, finetune, recipe.qat, precision, recipe.quantize
        )
    return student, journals
