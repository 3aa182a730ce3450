"""slimgate's ZenML steps, for your own pipelines. `core/run/table.py` shows their order and arguments."""

from typing import TYPE_CHECKING

from slimgate.core.base.lazy import lazy_exports

if TYPE_CHECKING:
    from slimgate.steps.compression import (
        benchmark,
        benchmark_pruned,
        build_gated_student,
        choose_precision,
        choose_target,
        evaluate,
        export_onnx,
        export_pruned,
        fingerprint,
        kd_finetune,
        lagrangian_train,
        load_teacher,
        profile_latency,
        train_teacher,
    )
    from slimgate.steps.options import (
        check_options,
        prune_plain,
        recover_masked,
        sparsify,
        sweep_batch_sizes,
        train_quantized,
    )
    from slimgate.steps.publishing import promote, publish

__all__ = [
    "benchmark",
    "benchmark_pruned",
    "build_gated_student",
    "check_options",
    "choose_precision",
    "choose_target",
    "evaluate",
    "export_onnx",
    "export_pruned",
    "fingerprint",
    "kd_finetune",
    "lagrangian_train",
    "load_teacher",
    "profile_latency",
    "promote",
    "prune_plain",
    "publish",
    "recover_masked",
    "sparsify",
    "sweep_batch_sizes",
    "train_quantized",
    "train_teacher",
]
_OPTIONS = ("check_options", "prune_plain", "recover_masked", "sparsify", "sweep_batch_sizes", "train_quantized")
__getattr__ = lazy_exports(
    __name__,
    dict.fromkeys(__all__, "compression")
    | dict.fromkeys(_OPTIONS, "options")
    | dict.fromkeys(("promote", "publish"), "publishing"),
)
