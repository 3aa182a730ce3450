"""A model that is described or exported wrongly must be refused before the work, not shipped broken."""

import numpy as np
import torch

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.config.recipe import PruningConfig
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.effort import check_size
from slimgate.core.models.inference import predict
from slimgate.core.pruning.gates import gated, hard_gates
from slimgate.core.runtimes.export import check_parity, export_baseline, export_onnx
from slimgate.core.structure.form import Form
from slimgate.core.structure.layers import wide_head
from slimgate.core.structure.limits import Limits
from slimgate.core.structure.sites import Plan

_TOLERANCE = 1e-4


def check_supported(teacher: Bundle) -> None:
    check_size(teacher.model)
    if wide_head(teacher.model):
        _check_head(teacher)
    check_surgery(teacher, Limits(teacher.structure, PruningConfig(multiple=4)))
    try:
        check_parity(export_baseline(teacher), teacher.example(3, ragged=True))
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


def why_unfit(teacher: Bundle, form: Form) -> str | None:
    """A model's code may read a layer's weight, which a factored layer does not have."""
    try:
        export_onnx(teacher.formed(form))
    except Exception as error:  # The model's own code may raise anything.
        return _first_line(error)
    return None


@torch.no_grad()
def surgery_error(teacher: Bundle, plan: Plan) -> float:
    """How far the sliced model is from the gated one, relative to the largest logit."""
    inputs = teacher.example(2, ragged=True)
    with gated(teacher.model, teacher.structure, hard_gates(teacher.structure, plan)):
        expected = inputs.real(teacher.model(*inputs))
    return _relative_error(inputs.real(teacher.pruned(plan).model(*inputs)), expected)


@torch.no_grad()
def _check_head(teacher: Bundle) -> None:
    inputs = teacher.example(2, ragged=True)
    expected = inputs.predicting(teacher.model(*inputs))
    if not _relative_error(predict(teacher.model, inputs).compute(), expected) <= _TOLERANCE:
        raise InputError("This model changes its logits after its last linear layer, which slimgate cannot follow.")


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).abs().max() / expected.abs().max().clamp_min(1e-6))


def _first_line(error: Exception) -> str:
    return first_line(error)[:300]
