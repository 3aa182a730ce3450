"""A model that is described or exported wrongly must be refused before the work, not shipped broken."""

import numpy as np
import torch

from slimgate.core.errors import InputError
from slimgate.core.export.bundle import Bundle
from slimgate.core.export.onnx_file import check_parity, export_onnx
from slimgate.core.pruning.limits import Limits
from slimgate.core.pruning.masking import gated, hard_gates
from slimgate.core.pruning.sites import Plan
from slimgate.core.recipe import PruningConfig

_TOLERANCE = 1e-4


def check_supported(teacher: Bundle) -> None:
    check_surgery(teacher, Limits(teacher.structure, PruningConfig(multiple=4)))
    try:
        check_parity(export_onnx(teacher), teacher.example(3))
    except Exception as error:  # ONNX Runtime's errors have no other common base.
        raise InputError(f"This model cannot be exported to ONNX: {_first_line(error)}") from error


def check_surgery(teacher: Bundle, limits: Limits) -> None:
    plan = limits.random_plan(np.random.default_rng(0), 0.6)
    for blocks_kept in ([0], []) if limits.blocks else ([0],):
        try:
            error = surgery_error(teacher, plan | dict.fromkeys(limits.blocks, blocks_kept))
        except Exception as failure:  # The model's own code may raise anything.
            raise InputError(f"This model cannot be sliced: {_first_line(failure)}") from failure
        if not error <= _TOLERANCE:
            raise InputError(
                f"This model cannot be sliced: its output changes by {error:.2g}. "
                "Its code may compute with the number of channels."
            )


@torch.no_grad()
def surgery_error(teacher: Bundle, plan: Plan) -> float:
    """How far the sliced model is from the gated one, relative to the largest logit."""
    inputs = teacher.example(2)
    with gated(teacher.model, teacher.structure, hard_gates(teacher.structure, plan)):
        expected = teacher.model(inputs)
    return float((teacher.pruned(plan).model(inputs) - expected).abs().max() / expected.abs().max().clamp_min(1e-6))


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
