"""The steps that a recipe must ask for. Like `code`, `files` is taken for the cache key alone."""

from typing import Annotated

from zenml import step

from slimgate.core.toolbox import checks as option_checks
from slimgate.core.run import stages
from slimgate.core.data.dataset import TrainingData
from slimgate.core.models.bundle import Bundle
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.base.hardware import Hardware
from slimgate.core.base.journal import Journal
from slimgate.core.measure import throughput
from slimgate.core.measure.throughput import Throughput
from slimgate.core.toolbox.checks import Digest
from slimgate.core.config.options import MaskedConfig, PlainConfig, QatConfig, SparsityConfig, ThroughputConfig
from slimgate.core.base.progress import heading
from slimgate.core.config.recipe import FinetuneConfig, PruningConfig, QuantizeConfig, Recipe, RefitConfig, Workload
from slimgate.steps import materializers  # noqa: F401  The import registers them.
from slimgate.steps.checkpoints import checkpoint
from slimgate.steps.code import Code


@step(enable_cache=False)
def check_options(
    teacher: Bundle, data: TrainingData, recipe: Recipe, code: Code
) -> tuple[Annotated[Digest, "plain_files"], Annotated[Digest, "sparsity_files"], Annotated[Digest, "masked_files"]]:
    heading("Checking the options and their files")
    plain, sparsity, masked = option_checks.check_options(teacher, data, recipe)
    return plain, sparsity, masked


@step
def prune_plain(
    teacher: Bundle,
    data: TrainingData,
    config: PlainConfig,
    pruning: PruningConfig,
    refit: RefitConfig,
    code: Code,
    files: Digest | None = None,
) -> tuple[Annotated[Bundle, "pruned_student"], Annotated[Journal, "cut_history"]]:
    heading("Cutting to a ratio")
    pruned, history = stages.prune_plain(teacher, data, config, pruning, refit)
    return pruned, history


@step
def sparsify(
    teacher: Bundle,
    student: Bundle,
    data: TrainingData,
    config: SparsityConfig,
    code: Code,
    files: Digest | None = None,
) -> tuple[Annotated[Bundle, "sparse_student"], Annotated[Journal, "sparsity_history"]]:
    heading("Setting weights to zero")
    sparse, history = stages.sparsify(teacher, student, data, config)
    return sparse, history


@step
def recover_masked(
    teacher: Bundle,
    student: Bundle,
    data: TrainingData,
    config: FinetuneConfig,
    masked: MaskedConfig,
    code: Code,
    files: Digest | None = None,
) -> tuple[Annotated[Bundle, "recovered_student"], Annotated[Journal, "masked_history"]]:
    heading("Recovering on masked patches")
    with checkpoint() as path:
        recovered, history = stages.recover_masked(teacher, student, data, config, masked, path)
    return recovered, history


@step
def train_quantized(
    teacher: Bundle,
    student: Bundle,
    data: TrainingData,
    config: FinetuneConfig,
    qat: QatConfig,
    precision: PrecisionPlan,
    quantize: QuantizeConfig,
    code: Code,
) -> tuple[Annotated[Bundle, "qat_student"], Annotated[Journal, "qat_history"]]:
    heading("Distilling with int8's rounding")
    with checkpoint() as path:
        trained, history = stages.train_quantized(teacher, student, data, config, qat, precision, quantize, path)
    return trained, history


@step
def sweep_batch_sizes(
    shipped: Bundle, workload: Workload, config: ThroughputConfig, code: Code, hardware: Hardware
) -> Annotated[Throughput, "throughput"]:
    heading("Finding the best batch size")
    return throughput.sweep_batch_sizes(shipped, workload, config)
