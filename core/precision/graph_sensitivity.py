"""How far the output of an ONNX graph moves when one layer alone is rounded. A graph has no gradients to tell."""

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from slimgate.core.base.progress import track
from slimgate.core.feeding.feed import Feed
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.graphs.layers import layer_of, open_plain_session, weighted_nodes
from slimgate.core.models.onnx_file import join_outputs
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan

_ROUNDED = "rounded_layer"  # The input that numbers the layer to round.
_SAMPLES = 16


def rank_graph_layers(teacher: Bundle, plan: PrecisionPlan, feed: Feed) -> list[str]:
    """The worst first. Each layer gets a switch, so that one session tries them all."""
    file = export_onnx(teacher, plan.tuning).onnx
    assert file is not None
    model = file.graph()
    layers = _add_switches(model.graph, plan)
    session = open_plain_session(model.SerializeToString(), torch.get_num_threads())
    inputs = feed.batch("sensitivity", 0, _SAMPLES).inputs.to("cpu")

    def rows_with_rounded(number: int) -> torch.Tensor:
        outputs = session.run(None, inputs.arrays() | {_ROUNDED: np.array(number, np.int64)})
        return inputs.predicting(torch.from_numpy(join_outputs(outputs)))

    exact, damage = rows_with_rounded(-1), {}
    for number, layer in enumerate(track(layers, "trying layers")):
        divergence = feed.task.divergence(rows_with_rounded(number), exact, 1.0)
        damage[layer] = float(divergence.nan_to_num(torch.inf))
    return sorted(damage, key=damage.__getitem__, reverse=True)


def _add_switches(graph: onnx.GraphProto, plan: PrecisionPlan) -> list[str]:
    """Gives the layers in the order of their numbers."""
    weights, switched = {tensor.name: tensor for tensor in graph.initializer}, weighted_nodes(graph)
    numbers = {node.name: number for number, node in enumerate(switched)}
    graph.input.append(helper.make_tensor_value_info(_ROUNDED, onnx.TensorProto.INT64, []))
    nodes = []
    for node in graph.node:
        if node.name in numbers:
            at, (x, weight) = node.name, node.input[:2]
            constants = {
                "number": np.array(numbers[at], np.int64),
                "weight": _rounded_weight(node, weights[weight], plan),
            }
            graph.initializer.extend(numpy_helper.from_array(value, f"{at}/{key}") for key, value in constants.items())
            nodes += [
                *_rounding_nodes(x, f"{at}/x", plan),
                helper.make_node("Equal", [_ROUNDED, f"{at}/number"], [f"{at}/on"]),
                helper.make_node("Where", [f"{at}/on", f"{at}/x", x], [f"{at}/chosen_x"]),
                helper.make_node("Where", [f"{at}/on", f"{at}/weight", weight], [f"{at}/chosen_weight"]),
            ]
            node.input[0], node.input[1] = f"{at}/chosen_x", f"{at}/chosen_weight"
        nodes.append(node)
    layers = list(map(layer_of, switched))
    del graph.node[:]
    graph.node.extend(nodes)
    return layers


def _rounding_nodes(source: str, target: str, plan: PrecisionPlan) -> list[onnx.NodeProto]:
    if plan.name == "fp16":
        return [
            helper.make_node("Cast", [source], [f"{target}/half"], to=onnx.TensorProto.FLOAT16),
            helper.make_node("Cast", [f"{target}/half"], [target], to=onnx.TensorProto.FLOAT),
        ]
    parts = [f"{target}/{part}" for part in ("codes", "scale", "zero")]
    return [
        helper.make_node("DynamicQuantizeLinear", [source], parts),
        helper.make_node("DequantizeLinear", parts, [target]),
    ]


def _rounded_weight(node: onnx.NodeProto, tensor: onnx.TensorProto, plan: PrecisionPlan) -> np.ndarray:
    """Each output channel has a scale of its own."""
    weight = numpy_helper.to_array(tensor)
    if plan.name == "fp16":
        return weight.astype(np.float16).astype(weight.dtype)
    is_transposed = any(x.name == "transB" and x.i for x in node.attribute)
    outputs = (
        0 if node.op_type == "Conv" or is_transposed else 1 if node.op_type == "ConvTranspose" else weight.ndim - 1
    )
    others = tuple(axis for axis in range(weight.ndim) if axis != outputs)
    step = np.abs(weight).max(others, keepdims=True).clip(1e-12) / plan.levels
    return ((weight / step).round() * step).astype(weight.dtype)
