"""slimgate's ZenML steps, for your own pipelines. `slimgate.pipelines.compression_pipeline` shows their wiring."""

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
from slimgate.steps.publishing import publish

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
    "publish",
    "train_teacher",
]
