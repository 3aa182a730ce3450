"""slimgate's ZenML steps, for your own pipelines. `core/run/table.py` shows their order and arguments."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from slimgate.core.base.forwarding import lazy_exports

if TYPE_CHECKING:
    from zenml.steps import BaseStep

__all__ = [
    *("fingerprint", "load_teacher", "check_options", "train_teacher", "choose_precision", "profile_latency"),
    *("choose_target", "build_gated_student", "lagrangian_train", "export_pruned", "prune_plain", "benchmark_pruned"),
    *("sparsify", "recover_masked", "kd_finetune", "train_quantized", "export_onnx", "evaluate", "benchmark"),
    *("sweep_batch_sizes", "publish", "promote", "plan_effort", "survey_precisions", "explore_cuts", "pick_best"),
]
__getattr__: Callable[[str], "BaseStep"] = lazy_exports(
    __name__, dict.fromkeys(__all__, "compression") | dict.fromkeys(("promote", "publish"), "publishing")
)
