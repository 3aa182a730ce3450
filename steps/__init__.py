"""slimgate's ZenML steps, for your own pipelines. `slimgate.pipelines.compression_pipeline` shows their wiring."""

from typing import TYPE_CHECKING

from slimgate.core.lazy import lazy_exports

if TYPE_CHECKING:
    from slimgate.steps.compression import (
        benchmark,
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
    from slimgate.steps.publishing import promote, publish

__all__ = [
    "benchmark",
    "build_gated_student",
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
    "publish",
    "train_teacher",
]
__getattr__ = lazy_exports(
    __name__, dict.fromkeys(__all__, "compression") | {"promote": "publishing", "publish": "publishing"}
)
