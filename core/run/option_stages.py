"""The stages that a recipe must ask for."""

from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.base.hardware import pick_device
from slimgate.core.base.journal import Journal
from slimgate.core.config.loops import FinetuneConfig, RefitConfig
from slimgate.core.config.options import MaskedConfig, PlainConfig, QatConfig, SparsityConfig, ThroughputConfig
from slimgate.core.config.recipe import PruningConfig, QuantizeConfig, Workload
from slimgate.core.data.dataset import TrainingData
from slimgate.core.distributed.launch import on_ranks
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure import throughput
from slimgate.core.measure.evaluation import Judge
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.memory_needs import check_training_memory
from slimgate.core.pruning.checks import check_surgery
from slimgate.core.pruning.refit import refit_if_better
from slimgate.core.reports.pick import Pick, what_ships
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.toolbox import sparsity
from slimgate.core.toolbox.patch_recovery import recover
from slimgate.core.toolbox.plain import plain_limits, plan_by_ratio
from slimgate.core.toolbox.qat import QuantizedDistillation


def prune_plain(
    teacher: Bundle, data: TrainingData, config: PlainConfig, pruning: PruningConfig, refit: RefitConfig
) -> tuple[Bundle, Journal]:
    check_training_memory(teacher.model, pick_device(data.device))
    limits = plain_limits(teacher, pruning)
    plan = plan_by_ratio(teacher, limits, config)
    if teacher.structure.removes_nothing(plan):
        raise InputError(f"plain.ratio={config.ratio} removes no unit. Raise it, or lower pruning.multiple.")
    check_surgery(teacher, limits)
    return refit_if_better(teacher, teacher.pruned(plan), data, refit, Journal())


def sparsify(teacher: Bundle, student: Bundle, data: TrainingData, config: SparsityConfig) -> tuple[Bundle, Journal]:
    check_training_memory(teacher.model, pick_device(data.device))
    sparse, feed = sparsity.sparsify(teacher, student, config), Feed(data, teacher)
    return sparse, Journal(summary=Judge(teacher, feed)(sparse.working_copy(feed.device)).holdout_figures())


@on_ranks
def recover_masked(
    teacher: Bundle,
    student: Bundle,
    data: TrainingData,
    config: FinetuneConfig,
    masked: MaskedConfig,
    checkpoint: Path | None = None,
) -> tuple[Bundle, Journal]:
    return recover(teacher, student, Feed(data, teacher), config.lasting(masked.steps), masked, checkpoint)


@on_ranks
def train_quantized(
    teacher: Bundle,
    student: Bundle,
    data: TrainingData,
    config: FinetuneConfig,
    qat: QatConfig,
    precision: PrecisionPlan,
    quantize: QuantizeConfig,
    checkpoint: Path | None = None,
) -> tuple[Bundle, Journal]:
    return QuantizedDistillation(teacher, student, Feed(data, teacher), config, qat, precision, quantize).run(
        checkpoint
    )


def sweep_batch_sizes(
    shipped: Bundle, workload: Workload, config: ThroughputConfig, pick: Pick | None = None
) -> throughput.Throughput:
    return throughput.sweep_batch_sizes(what_ships(shipped, pick), workload, config)
