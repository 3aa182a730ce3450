"""A model that is described or exported wrongly must be refused before the work, not shipped broken."""

from typing import Any

import numpy as np
import torch

from slimgate.core.base.errors import Fault, InputError, first_line
from slimgate.core.base.plugins import LLAMA_CPP
from slimgate.core.config.recipe import PruningConfig
from slimgate.core.feeding.inference import predict
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.graphs.layers import CONVOLUTIONS
from slimgate.core.models.graphs.module import macs_by_operator
from slimgate.core.models.memory_needs import announce_memory, check_size
from slimgate.core.pruning.gates import gated, hard_gates
from slimgate.core.runtimes.export import check_parity, export_baseline, export_onnx
from slimgate.core.runtimes.gguf.families import longest_text
from slimgate.core.structure.form import Form
from slimgate.core.structure.layers import is_language_model, wide_head
from slimgate.core.structure.limits import Limits
from slimgate.core.structure.sites import Plan

_TOLERANCE = 1e-4
_CHECKED = PruningConfig(multiple=4)


def check_supported(teacher: Bundle, runtime: str = "onnxruntime") -> Bundle:
    """The teacher without the sites whose cut its code cannot bear."""
    check_size(teacher.model, runtime)
    if is_language_model(teacher.model):
        announce_memory(teacher.model, runtime)
    if wide_head(teacher.model):
        _check_head(teacher)
    teacher = _with_int8_mode(teacher) if teacher.spec.architecture.is_graph else _sliceable(teacher)
    if runtime == LLAMA_CPP:
        _check_gguf(teacher)
        return teacher
    try:
        check_parity(baseline := export_baseline(teacher), teacher.example(3, ragged=True))
        if not is_language_model(teacher.model):  # The file must take a batch of one, and a text of another length.
            check_parity(baseline, teacher.example(1))
    except Exception as error:  # ONNX Runtime's errors have no other common base.
        raise InputError(f"This model cannot be exported to ONNX: {_first_line(error)}") from error
    return teacher


def _check_gguf(teacher: Bundle) -> None:
    model: Any = teacher.model.model
    baseline, longest = export_baseline(teacher, LLAMA_CPP), longest_text(model.config)
    if longest < (length := teacher.spec.preprocessing.shape[-1]):
        raise InputError(f"llama.cpp runs this model on up to {longest} tokens, and the sequence length is {length}.")
    try:
        # A wrong rotary embedding or window shows only in a long text.
        check_parity(baseline, teacher.example(1))
    except Fault as error:
        raise InputError(f"llama.cpp does not compute what this model does. {error}") from error


def _sliceable(teacher: Bundle) -> Bundle:
    """A description is right or wrong as a whole. A traced site may bear some widths and not others."""
    limits = Limits(teacher.structure, _CHECKED)
    if teacher.structure.is_traced:
        cuts = [{x: kept for x, kept in _cut_of_all(limits).items() if x not in limits.blocks}]
        cuts += [{x: list(range(limits.sizes[x][-2])) for x in cuts[0]}] if teacher.structure.resizes else []
        for cut in cuts:
            whole = teacher.spec.whole
            whole = whole | _unsafe_sites(teacher, {x: kept for x, kept in cut.items() if x not in whole})
            teacher = Bundle(teacher.model, teacher.spec.model_copy(update={"whole": whole}))
        limits = Limits(teacher.structure, _CHECKED)
    if limits.sites:
        check_surgery(teacher, limits)
    return teacher


def _with_int8_mode(teacher: Bundle) -> Bundle:
    """Chooses between static and dynamic int8 for an ONNX graph.

    ONNX Runtime's dynamic quantization speeds up only matrix products.
    """
    try:
        macs = macs_by_operator(teacher.model, *teacher.example(3))
    except RuntimeError as error:
        raise InputError(f"The teacher cannot be used, as {error}.") from error
    mode = "static" if 2 * sum(macs[kind] for kind in CONVOLUTIONS) >= macs.total() else "dynamic"
    architecture = teacher.spec.architecture
    architecture = architecture.model_copy(update={"args": architecture.args | {"int8": mode}})
    return Bundle(teacher.model, teacher.spec.model_copy(update={"architecture": architecture}))


def _unsafe_sites(teacher: Bundle, plan: Plan) -> dict[str, str]:
    if not (fault := plan and _fault(teacher, plan)):
        return {}
    if len(names := list(plan)) == 1:
        return {names[0]: f"after a cut, {fault}"}
    first, second = ({name: plan[name] for name in half} for half in (names[::2], names[1::2]))
    return _unsafe_sites(teacher, first) | _unsafe_sites(teacher, second)


def check_surgery(teacher: Bundle, limits: Limits) -> None:
    for blocks_kept in ([0], []) if limits.blocks else ([0],):
        if fault := _fault(teacher, _cut_of_all(limits) | dict.fromkeys(limits.blocks, blocks_kept)):
            raise InputError(f"This model cannot be sliced: {fault}.")


def _cut_of_all(limits: Limits) -> Plan:
    plan = limits.random_plan(np.random.default_rng(0), 0.6)
    return {site.name: plan[site.name][: limits.sizes[site.name][-2]] for site in limits.sites}


def _fault(teacher: Bundle, plan: Plan) -> str | None:
    try:
        error = surgery_error(teacher, plan)
    except Exception as failure:  # The model's own code may raise anything.
        return _first_line(failure)
    if error <= _TOLERANCE:
        return None
    return f"its output changes by {error:.2g}, so its code may compute with the number of channels"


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
    actual = inputs.real(teacher.pruned(plan).model(*inputs))
    return _relative_error(teacher.spec.task.in_order_of(actual, expected), expected)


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
