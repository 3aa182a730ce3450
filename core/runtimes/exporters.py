"""PyTorch's two ways from a module to ONNX. torch.export makes what ships, and the tracer makes drafts quickly."""

import ast
import functools
import importlib.util
import logging
import warnings
from contextlib import redirect_stderr
from io import StringIO
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import nn

from slimgate.core.base.progress import quiet
from slimgate.core.data.batch import Inputs
from slimgate.core.models.onnx_file import OPSET, OnnxFile
from slimgate.core.runtimes.fixed_sizes import Axes, fixed_sizes

CAPTURED = "torch.export"  # The name of such a graph.
_SCOPES = "pkg.torch.onnx.name_scopes"


@functools.cache
def has_tracer() -> bool:
    """PyTorch has announced its removal."""
    return importlib.util.find_spec("torch.onnx._internal.torchscript_exporter") is not None


def trace(model: nn.Module, inputs: Inputs, axes: Axes) -> OnnxFile:
    file = OnnxFile()
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), fixed_sizes(axes):
        torch.onnx.export(model, tuple(inputs), str(file.path), dynamo=False, dynamic_axes=axes, **_names(inputs, axes))
    return _with_every_input(file.tidied(), inputs, axes)


def _with_every_input(file: OnnxFile, inputs: Inputs, axes: Axes) -> OnnxFile:
    """The tracer leaves out an input that nothing reads, as after a cut of its only reader. Callers still send it."""
    model = file.graph()
    present = {tensor.name for tensor in model.graph.input}
    if present.issuperset(inputs.tensors):
        return file
    for position, (name, array) in enumerate(inputs.arrays().items()):
        if name not in present:
            shape = [axes[name].get(axis, size) for axis, size in enumerate(array.shape)]
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.insert(position, onnx.helper.make_tensor_value_info(name, kind, shape))
    onnx.load_external_data_for_model(model, str(file.path.parent))
    return OnnxFile.of(model)


def capture(model: nn.Module, inputs: Inputs, axes: Axes) -> OnnxFile:
    varying = tuple(dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in inputs.tensors)
    with quiet(logging.ERROR), redirect_stderr(StringIO()), torch.no_grad():  # A failure prints the whole graph.
        captured = torch.export.export(_Root(model, axes).eval(), tuple(inputs), dynamic_shapes=(varying,))
        captured.example_inputs = None  # Or it gains checks of its inputs, on which the translation can fail.
        program = torch.onnx.export(captured, verbose=False, **_names(inputs, axes))
    assert program is not None
    _name_by_module(graph := program.model.graph)
    graph.name = CAPTURED
    # Inner sizes stay unnamed. With names, ONNX Runtime joins each sum with its norm, which is slower on a CPU.
    for tensor in (x for x in (*graph.inputs, *(x for node in graph for x in node.outputs)) if x.shape is not None):
        sizes, named = [x if isinstance(x, int) else None for x in tensor.shape or ()], axes.get(str(tensor.name), {})
        tensor.shape = ir.Shape([named.get(axis, size) for axis, size in enumerate(sizes)])
    # The notes of the nodes hold this machine's paths.
    with quiet():
        passes.ClearMetadataAndDocStringPass()(program.model)
    return OnnxFile.written(program.model)


def _names(inputs: Inputs, axes: Axes) -> dict[str, Any]:
    given = list(inputs.tensors)
    return {"opset_version": OPSET, "input_names": given, "output_names": list(axes)[len(given) :]}


class _Root(nn.Module):
    def __init__(self, model: nn.Module, axes: Axes) -> None:
        super().__init__()
        self.root, self._axes = model, axes

    def forward(self, *tensors: torch.Tensor) -> Any:
        with fixed_sizes(self._axes):
            return self.root(*tensors)


def _name_by_module(graph: ir.Graph) -> None:
    """Precisions find the nodes of a layer by their names. A fused node belongs to the owner of its weight."""
    for number, node in enumerate(graph):
        scopes = ast.literal_eval(node.metadata_props.get(_SCOPES, "[]"))
        module = scopes[-2].removeprefix("root").lstrip(".") if len(scopes) > 1 else ""
        weight = node.inputs[1] if node.op_type in ("Conv", "Gemm") else None
        if weight and (name := str(weight.name)).startswith("root.") and name.endswith(".weight"):
            module = name.removeprefix("root.").removesuffix(".weight")
        node.name = f"/{module}/{node.op_type}_{number}"
