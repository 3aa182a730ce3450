"""Read a user's ONNX file, and bring it into one form: any batch and size, logits at the end, constants folded."""

import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper, version_converter
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.base.plugins import MODULE
from slimgate.core.models.graphs.roles import LOGITS, PIXELS, Roles, find_roles, sizes_of, true_inputs
from slimgate.core.models.onnx_file import LARGEST_FILE, OPSET
from slimgate.core.serving.graphs import PAST

ROLES_KEY = "slimgate.roles"
_ROUNDED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits", "QLinearConv", "ConvInteger")
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_ENDINGS = {"Softmax": "classification", "Sigmoid": "multi-label"}  # Each with the end of its tasks' names.


def read_outline(path: Path) -> onnx.ModelProto:
    """Reads the graph without the weights that lie beside it. A file that cannot be a teacher is refused."""
    try:
        model = onnx.load(path, load_external_data=False)
    except (DecodeError, OSError) as error:
        raise InputError(f"{path} is damaged, or is no ONNX file.") from error
    graph = model.graph
    if not (graph.node and graph.output and true_inputs(graph)):
        raise InputError(f"{path} is damaged, or is no ONNX file.")
    if any(node.op_type in _ROUNDED for node in graph.node) or any(x.data_type in _HALVES for x in graph.initializer):
        raise InputError(f"{path} is quantized or in half precision already. Give the fp32 file that it was made of.")
    if any(tensor.name.startswith(PAST) for tensor in graph.input):
        raise InputError(f"{path} is a language model. Give its Hub id or its saved folder, which has no ONNX file.")
    return model


def files_of(path: Path) -> list[Path]:
    """The graph, and the files beside it that hold its weights."""
    stored = (x for x in read_outline(path).graph.initializer if uses_external_data(x))
    locations = [Path(name) for name in sorted({ExternalDataInfo(x).location for x in stored})]
    for location in locations:
        if location.is_absolute() or ".." in location.parts or not (path.parent / location).is_file():
            raise InputError(f"{path} keeps its weights in {location}, which must lie beside it.")
    files = [path, *(path.parent / location for location in locations)]
    if sum(file.stat().st_size for file in files) > LARGEST_FILE:
        raise InputError(f"{path} has over 2.1 GB of weights. For such a model, give its PyTorch form.")
    return files


def read_graph(path: Path, task: str, name: str, args: dict[str, Any]) -> onnx.ModelProto:
    """Its metadata holds the `Roles`. `reference/graphs.py` checks that it gives what the file does."""
    model = read_outline(path)
    roles = find_roles(path, model.graph, task, name, args)
    try:
        # The Hub's cache holds links, which ONNX's own loader does not follow.
        for tensor in (x for x in model.graph.initializer if uses_external_data(x)):
            _load_weight(tensor, path.parent)
        if default_opset(model) < OPSET:
            model = version_converter.convert_version(model, OPSET)
        _keep_only(model.graph, roles)
        _open_sizes(model.graph, roles, task)
        model = _folded(model)
    except Exception as error:  # ONNX and its runtime have no common base for their errors.
        raise InputError(f"ONNX Runtime cannot load {path}: {first_line(error)}") from error
    if LOGITS in roles.outputs and task != MODULE:
        roles = _without_last_activation(path, model.graph, roles, task)
    del model.metadata_props[:]
    helper.set_model_props(model, {ROLES_KEY: roles.model_dump_json()})
    return model


def default_opset(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def _load_weight(tensor: onnx.TensorProto, folder: Path) -> None:
    place = ExternalDataInfo(tensor)
    with (folder / place.location).open("rb") as file:
        file.seek(place.offset or 0)
        tensor.raw_data = file.read(place.length or -1)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _keep_only(graph: onnx.GraphProto, roles: Roles) -> None:
    """Weights that are listed as inputs could not be folded."""
    inputs, outputs = true_inputs(graph), [x for x in graph.output if x.name in roles.outputs.values()]
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.extend(inputs)
    graph.output.extend(outputs)


def _open_sizes(graph: onnx.GraphProto, roles: Roles, task: str) -> None:
    """A stock export has the sizes of its example written in, though most models run on any."""
    fixed_batch = sizes_of(graph.input[0])[0]
    for tensor in graph.input:
        open_axes = {0: "batch"}
        if PIXELS in roles.inputs and task != MODULE:
            open_axes |= {1: "height", 2: "width"} if roles.channels_last else {2: "height", 3: "width"}
        elif task != MODULE:
            open_axes[1] = "length"
        for axis, name in open_axes.items():
            tensor.type.tensor_type.shape.dim[axis].dim_param = name
    for tensor in graph.output:
        sizes = tensor.type.tensor_type.shape.dim
        is_span = task == "question-answering"
        for axis in range(min(1, len(sizes)) if task == MODULE else len(sizes) - (not is_span)):
            sizes[axis].dim_param = "batch" if axis == 0 else f"{tensor.name}_{axis}"
    if fixed_batch:
        _free_the_batch(graph, fixed_batch)


def _free_the_batch(graph: onnx.GraphProto, batch: int) -> None:
    """A reshape to [1, 512] becomes one that keeps its input's first size."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in (node for node in graph.node if node.op_type == "Reshape" and node.input[1] in constants):
        shape = numpy_helper.to_array(constants[node.input[1]]).copy()
        if len(shape) > 1 and shape[0] == batch:
            shape[0] = 0
            node.input[1] = f"{node.output[0]}/any_batch"
            graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
            del node.attribute[:]  # With `allowzero`, a zero would be a size.


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Folds constants, and BatchNorm into the convolutions. At this level, the runtime uses only standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/folded.onnx"
        # As a Gemm, a transformer's product would hide from the fusion of its attention.
        onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
        )
        folded = onnx.load(options.optimized_model_filepath)
    del folded.opset_import[:], folded.graph.value_info[:]
    folded.opset_import.extend(model.opset_import)  # The runtime lists every domain that it knows.
    return folded


def _without_last_activation(path: Path, graph: onnx.GraphProto, roles: Roles, task: str) -> Roles:
    """Scores and served answers are made of logits."""
    (output,) = graph.output
    last = next(node for node in graph.node if output.name in node.output)
    if last.op_type not in _ENDINGS or task.endswith("regression"):
        return roles
    is_lone_logit = last.op_type == "Sigmoid" and sizes_of(output)[-1] == 1
    if not (task.endswith(_ENDINGS[last.op_type]) or is_lone_logit):
        raise InputError(
            f"{path} ends in a {last.op_type}, as a model for {_ENDINGS[last.op_type]} does. Set model.task."
        )
    activation, last.op_type = last.op_type, "Identity"
    del last.attribute[:]
    return roles.model_copy(update={"dropped_activation": activation})
