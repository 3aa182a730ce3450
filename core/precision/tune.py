"""Keep fused operators and NHWC where they give the same answers and measure faster.

That is tried on the CUDA provider and, since slimgate has not written its operators, for a teacher in ONNX.
"""

from collections.abc import Iterator

import numpy as np
from torch import nn

from slimgate.core.base.errors import InputError, Withheld, first_line
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import Workload
from slimgate.core.data.batch import IDS, MASK
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.measure.timer import export_for_timing, time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.runtimes.onnx_runtime import KERNEL_ERRORS, OnnxRuntime
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.tuning import Tuning
from slimgate.core.structure.layers import is_language_model

_PAIRS = 60
_LEAST_GAIN = 1.02
_TOLERANCE = 0.02  # This is a share of the norm of the logits. Kernels differ in their rounding, in TF32 too.
# New tokens, and all tokens. Kernels are picked by such lengths, and a server meets every one.
_ODD_LENGTHS = ((1, 2), (3, 3), (16, 17))


def tuned_full(teacher: Bundle, workload: Workload) -> PrecisionPlan:
    """The baseline is as fast as fp32 can be made, so that a speed-up is never that of the tuning alone."""
    plan = tune(teacher, PrecisionPlan.full(workload, teacher), workload)
    return plan.model_copy(update={"baseline": plan.tuning})


def tune(teacher: Bundle, plan: PrecisionPlan, workload: Workload) -> PrecisionPlan:
    if workload.runtime != "onnxruntime" or workload.tensorrt:  # TensorRT tunes itself.
        return plan
    if not (changes := list(_changes(teacher, workload))):
        return plan
    plan = plan.model_copy(update={"tuning": Tuning.first(workload)})
    best, inputs = export_for_timing(teacher, plan), teacher.example(3, ragged=True)
    expected = open_predictor(best, workload.runtime, workload.device)(inputs)
    for change in changes:
        other = plan.model_copy(update={"tuning": plan.tuning.model_copy(update=change)})
        try:
            candidate = export_for_timing(teacher, other)
            actual = open_predictor(candidate, workload.runtime, workload.device)(inputs)
            _try_odd_lengths(candidate, workload)
            gain = time_against(best, candidate, workload, _PAIRS).speedup_interval()[0]
        except Withheld:
            raise
        except (InputError, *KERNEL_ERRORS) as error:
            log.warning(
                "This %s does not run %s in %s: %s",
                "GPU" if workload.device == "cuda" else "CPU",
                other.tuning,
                plan.name,
                first_line(error),
            )
            continue
        if not (actual - expected).norm() <= _TOLERANCE * expected.norm():
            log.warning("With %s, %s gives other answers, so that is not used.", other.tuning, plan.name)
            continue
        log.info("With %s, %s runs at %.2f× its speed before.", other.tuning, plan.name, gain)
        if gain >= _LEAST_GAIN:
            plan, best = other, candidate
    return plan


def _try_odd_lengths(candidate: Bundle, workload: Workload) -> None:
    """Raises if a kernel refuses one. An encoder's attention has as many keys as queries, so it needs no such trial."""
    if is_language_model(candidate.model):
        predict = OnnxRuntime().predictor(candidate, workload.device, workload.threads)
        for new, total in _ODD_LENGTHS:
            predict({IDS: np.zeros((1, new), np.int64), MASK: np.ones((1, total), np.int64)})


def _changes(teacher: Bundle, workload: Workload) -> Iterator[dict[str, object]]:
    on_gpu, structure = workload.device == "cuda", teacher.structure
    if teacher.spec.architecture.is_graph:
        can_fuse, convolves = structure.int8 == "dynamic", structure.int8 == "static"
    else:
        # One convolution only cuts an image into patches.
        can_fuse = on_gpu and structure.has_heads
        convolves = sum(isinstance(layer, nn.Conv2d) for layer in teacher.model.modules()) > 1
    if can_fuse and workload.operators == "auto":
        yield {"operators": "fused"}
    if convolves and on_gpu:
        yield {"nhwc": True}
