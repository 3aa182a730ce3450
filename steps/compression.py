"""One ZenML step for each stage in core, with its name and its arguments.

ZenML's cache key covers a step's inputs and its own source, but not the code that it calls or the machine.
So steps take `code` and, where they time or quantize, `hardware`, without reading them.
ZenML also reads a step's `return` to count its outputs, so tuples are spelled out.
"""

from typing import Annotated

from zenml import step
from zenml.config.source import Source, SourceType

from slimgate.core.measure import evaluation
from slimgate.core.run import stages
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.models.bundle import Bundle
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.base.hardware import Hardware, identify_hardware
from slimgate.core.base.journal import Journal
from slimgate.core.measure import benchmark as benchmarks
from slimgate.core.measure import latency_profile as profiles
from slimgate.core.measure.benchmark import Benchmark
from slimgate.core.measure.latency_profile import LatencyProfile
from slimgate.core.models.source import TeacherSource
from slimgate.core.toolbox.checks import Digest
from slimgate.core.config.options import MaskedConfig
from slimgate.core.base.progress import heading
from slimgate.core.pruning.student import GatedStudent
from slimgate.core.config.recipe import (
    FinetuneConfig,
    ImportanceConfig,
    ProbeConfig,
    ProfileConfig,
    PruningConfig,
    QuantizeConfig,
    Recipe,
    RefitConfig,
    SearchConfig,
    Target,
    TeacherTrainingConfig,
    Workload,
)
from slimgate.core.models.scores import Evaluation
from slimgate.core.config.section import Count
from slimgate.steps import materializers  # The import registers them.
from slimgate.steps.checkpoints import checkpoint
from slimgate.steps.code import Code
from slimgate.steps.teachers import find_again, locate

# Given the class, ZenML would look for a source root on import, which fails in an interactive Python.
_FLAG = Source(module=materializers.__name__, attribute="FlagMaterializer", type=SourceType.INTERNAL)


@step(enable_cache=False)
def fingerprint(
    recipe: Recipe,
) -> tuple[
    Annotated[TeacherSource, "teacher_source"],
    Annotated[TrainingData, "training_data"],
    Annotated[Split, "reporting_data"],
    Annotated[Code, "code"],
    Annotated[Hardware, "hardware"],
]:
    heading("Fingerprinting the data, the teacher and this machine")
    source, data, reporting = stages.fingerprint(recipe, locate)
    return source, data, reporting, Code.here(source.code_sha256), identify_hardware()


@step(output_materializers={"needs_training": _FLAG})
def load_teacher(
    source: TeacherSource,
    data: TrainingData,
    reporting: Split,
    input_size: int | None,
    keep_all_classes: bool,
    train: bool | str,
    code: Code,
) -> tuple[Annotated[Bundle, "loaded_teacher"], Annotated[bool, "needs_training"]]:
    heading("Loading the teacher")
    source = find_again(source)
    teacher, needs_training = stages.load_teacher(source, data, reporting, input_size, keep_all_classes, train)
    return teacher, needs_training


@step
def train_teacher(
    teacher: Bundle, needed: bool, pretrained: bool, data: TrainingData, config: TeacherTrainingConfig, code: Code
) -> tuple[Annotated[Bundle, "teacher"], Annotated[Journal, "teacher_history"]]:
    heading("Training the teacher" if needed else "Checking the teacher")
    with checkpoint() as path:
        teacher, history = stages.train_teacher(teacher, needed, pretrained, data, config, path)
    return teacher, history


@step
def choose_precision(
    teacher: Bundle,
    data: TrainingData,
    wanted: str,
    target: Target,
    workload: Workload,
    config: QuantizeConfig,
    static: bool,
    code: Code,
    hardware: Hardware,
) -> Annotated[PrecisionPlan, "precision"]:
    heading("Choosing the precision")
    return stages.choose_precision(teacher, data, wanted, target, workload, config, static)


@step
def profile_latency(
    teacher: Bundle,
    workload: Workload,
    precision: PrecisionPlan,
    config: ProfileConfig,
    pruning: PruningConfig,
    code: Code,
    hardware: Hardware,
) -> Annotated[LatencyProfile, "profile"]:
    heading("Profiling latency")
    return profiles.profile_latency(teacher, workload, precision, config, pruning)


@step
def choose_target(
    teacher: Bundle,
    data: TrainingData,
    profile: LatencyProfile,
    max_drop: float,
    importance: ImportanceConfig,
    refit: RefitConfig,
    finetune: FinetuneConfig,
    quantize: QuantizeConfig,
    code: Code,
) -> Annotated[Target, "chosen_target"]:
    heading("Finding the highest speed-up inside the quality limit")
    return stages.choose_target(teacher, data, profile, max_drop, importance, refit, finetune, quantize)


@step
def build_gated_student(
    teacher: Bundle, data: TrainingData, profile: LatencyProfile, target: Target, config: ImportanceConfig, code: Code
) -> Annotated[GatedStudent, "gated_student"]:
    heading("Building the gated student")
    return stages.build_gated_student(teacher, data, profile, target, config)


@step
def lagrangian_train(
    gated: GatedStudent,
    data: TrainingData,
    profile: LatencyProfile,
    target: Target,
    config: SearchConfig,
    probes: ProbeConfig,
    code: Code,
) -> tuple[Annotated[GatedStudent, "trained_gates"], Annotated[Journal, "search_history"]]:
    heading("Training the gates")
    with checkpoint() as path:
        gated, history = stages.lagrangian_train(gated, data, profile, target, config, probes, path)
    return gated, history


@step
def export_pruned(
    teacher: Bundle,
    gated: GatedStudent,
    data: TrainingData,
    profile: LatencyProfile,
    target: Target,
    probes: ProbeConfig,
    config: RefitConfig,
    code: Code,
) -> tuple[Annotated[Bundle, "pruned_student"], Annotated[Journal, "cut_history"]]:
    heading("Cutting and refitting")
    pruned, history = stages.export_pruned(teacher, gated, data, profile, target, probes, config)
    return pruned, history


@step
def benchmark_pruned(
    teacher: Bundle, pruned: Bundle, workload: Workload, pairs: Count, code: Code, hardware: Hardware
) -> Annotated[Benchmark, "pruned_benchmark"]:
    heading("Benchmarking the cut")
    return stages.benchmark_pruned(teacher, pruned, workload, pairs)


@step
def kd_finetune(
    teacher: Bundle,
    pruned: Bundle,
    data: TrainingData,
    config: FinetuneConfig,
    masked: MaskedConfig,
    code: Code,
    files: Digest | None = None,
) -> tuple[Annotated[Bundle, "finetuned_student"], Annotated[Journal, "finetune_history"]]:
    heading("Distilling")
    with checkpoint() as path:
        student, history = stages.kd_finetune(teacher, pruned, data, config, masked, path)
    return student, history


@step
def export_onnx(
    teacher: Bundle,
    model: Bundle,
    data: TrainingData,
    precision: PrecisionPlan,
    config: QuantizeConfig,
    device: str,
    code: Code,
    hardware: Hardware,
) -> tuple[Annotated[Bundle, "shipped_student"], Annotated[Journal, "export_history"]]:
    heading(f"Exporting to ONNX in {precision.name}")
    shipped, history = stages.export_onnx(teacher, model, data, precision, config, device)
    return shipped, history


@step
def benchmark(
    teacher: Bundle,
    student: Bundle,
    precision: PrecisionPlan,
    workload: Workload,
    pairs: Count,
    code: Code,
    hardware: Hardware,
) -> Annotated[Benchmark, "benchmark"]:
    heading("Benchmarking")
    return benchmarks.benchmark(teacher, student, precision, workload, pairs)


@step
def evaluate(
    teacher: Bundle, shipped: Bundle, reporting: Split, device: str, code: Code, hardware: Hardware
) -> Annotated[Evaluation, "evaluation"]:
    heading("Evaluating the ONNX file")
    return evaluation.evaluate(teacher, shipped, reporting, device)
