"""Put the weights of an ONNX graph on int8's grid, with the corrections that those of a PyTorch model get."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable

import onnx
import torch
from onnx import helper, numpy_helper

from slimgate.core.data.batch import Inputs
from slimgate.core.measure.innovations import Moments
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.graphs.layers import layer_of, name_layers, open_plain_session, weighted_nodes
from slimgate.core.models.graphs.module import graph_in
from slimgate.core.precision.rounding import mean_error, round_weight, round_with_gptq
from slimgate.core.runtimes.quantize import PrecisionPlan


@torch.no_grad()
def round_graph(bundle: Bundle, plan: PrecisionPlan, calibration: Iterable[Inputs]) -> Bundle:
    model = copy.deepcopy(bundle.model)
    module = graph_in(model)
    assert module is not None
    proto = module.proto()
    name_layers(proto.graph)
    tensors = {tensor.name: tensor for tensor in proto.graph.initializer}
    readers = Counter(name for node in proto.graph.node for name in node.input)
    layers = [
        node
        for node in weighted_nodes(proto.graph)
        if _is_plain(node, tensors[node.input[1]], bundle.structure.int8 == "static")
        and readers[node.input[1]] == 1
        and layer_of(node) not in plan.float_layers
    ]
    seen = _measure_inputs(bundle, proto, layers, calibration) if layers else {}

    for node in layers:
        settings, moments = {x.name: helper.get_attribute_value(x) for x in node.attribute}, seen[node.name]
        has_outputs_first = node.op_type == "Conv" or settings.get("transB", 0)
        stored = torch.from_numpy(numpy_helper.to_array(tensors[node.input[1]]).copy())
        weight = stored if has_outputs_first else stored.T
        if settings.get("group", 1) > 1 or moments.independent:
            rounded = round_weight(weight, plan.levels)
        else:
            rounded = round_with_gptq(weight, moments, plan.levels)
        _overwrite(tensors[node.input[1]], rounded if has_outputs_first else rounded.T)
        # A product's bias is a node of its own, and stays as it is.
        bias = tensors.get(node.input[2]) if len(node.input) > 2 and readers[node.input[2]] == 1 else None
        if bias and list(bias.dims) == [len(weight)]:
            _overwrite(
                bias, torch.from_numpy(numpy_helper.to_array(bias).copy()) + mean_error(weight - rounded, moments)
            )
    module.replace_graph(proto)
    return Bundle(model, bundle.spec)


def _is_plain(node: onnx.NodeProto, weight: onnx.TensorProto, rounds_convolutions: bool) -> bool:
    """Whether it is a 2-D convolution or a linear layer. The quantizer gives any other the nearest values."""
    if weight.data_type != weight.FLOAT:
        return False
    if node.op_type == "Conv":
        return rounds_convolutions and len(weight.dims) == 4
    usual = {"alpha": 1.0, "beta": 1.0, "transA": 0}
    is_usual = all(helper.get_attribute_value(x) == usual[x.name] for x in node.attribute if x.name in usual)
    return node.op_type in ("Gemm", "MatMul") and len(weight.dims) == 2 and is_usual


def _measure_inputs(
    bundle: Bundle, proto: onnx.ModelProto, layers: list[onnx.NodeProto], calibration: Iterable[Inputs]
) -> dict[str, Moments]:
    """Runs a copy of the graph that also gives what each layer reads."""
    watched, module = copy.deepcopy(proto), graph_in(bundle.model)
    assert module is not None
    names = [f"{node.name}/input" for node in layers]
    for node, name in zip(layers, names, strict=True):
        watched.graph.node.append(helper.make_node("Identity", [node.input[0]], [name]))
        watched.graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    session = open_plain_session(watched.SerializeToString(), torch.get_num_threads())

    moments: dict[str, Moments] = defaultdict(Moments)
    for inputs in (batch.to("cpu") for batch in calibration):
        with module.recording() as calls:
            bundle.model(*inputs)
        for node, array in zip(layers, session.run(names, calls[0]), strict=True):
            x = torch.from_numpy(array)
            # Four axes would be taken for a feature map, and a product has its channels last.
            moments[node.name].watch(x.flatten(1, -2) if node.op_type != "Conv" and x.ndim > 3 else x, inputs)
    return moments


def _overwrite(tensor: onnx.TensorProto, values: torch.Tensor) -> None:
    tensor.CopyFrom(numpy_helper.from_array(values.contiguous().numpy(), tensor.name))
