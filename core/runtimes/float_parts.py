"""The parts of a graph that stay in float when the rest gets int8's fixed ranges.

ONNX Runtime's quantizer rounds each tensor once, with one range for all of it, and hands the result to every reader.
That includes the nodes that it was told to leave alone, so those are pointed back at the exact tensor afterwards.
"""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from slimgate.core.models.onnx_file import OnnxFile

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_LOWEST = "lowest_float"
_READ_NO_VALUES = ("Shape", "Size")
_ACTIVATIONS = ("Relu", "Clip")  # The quantizer removes these where the range of the rounding can do their work.


def store_constants_as_weights(model: onnx.ModelProto) -> None:
    """The tracer writes the 3 of `3 * x` as a node, and the quantizer would round that anew in each call."""
    for node in [node for node in model.graph.node if node.op_type == "Constant"]:
        value = node.attribute[0]
        if value.name == "value" and value.t.data_type == onnx.TensorProto.FLOAT:
            weight = model.graph.initializer.add()
            weight.CopyFrom(value.t)
            weight.name = node.output[0]
            model.graph.node.remove(node)


def on_tokens(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The transformer within a CNN: from a product or a LayerNorm to the next convolution."""
    found, written = [], set[str]()
    for node in model.graph.node:
        if node.op_type in ("MatMul", "LayerNormalization") or (node.op_type != "Conv" and written & {*node.input}):
            found.append(node)
            written.update(node.output)
    return found


def mark_ending(model: onnx.ModelProto) -> set[str]:
    """The names of the nodes that assemble the outputs, which are those that no layer comes after.

    An output that a layer writes itself first gets a node that only passes it on, so that every output has an ending.
    """
    graph = model.graph
    for output in graph.output:
        inner = f"{output.name}/exact"
        for node in graph.node:
            node.input[:] = [inner if name == output.name else name for name in node.input]
            node.output[:] = [inner if name == output.name else name for name in node.output]
        graph.node.append(onnx.helper.make_node("Identity", [inner], [output.name], f"/{output.name}/Identity"))

    ending, reaches_a_layer = set(), set[str]()
    for node in reversed(graph.node):
        if node.op_type not in _LAYERS and reaches_a_layer.isdisjoint(node.output):
            ending.add(node.name)
        elif node.op_type not in _READ_NO_VALUES:
            reaches_a_layer.update(node.input)
    return ending


def shield(model: onnx.ModelProto, spared: Collection[str]) -> set[str]:
    """Puts a node that changes no value after each spared layer, and gives the names of those.

    When ONNX Runtime loads a float layer between two roundings, it rounds that layer's weights after all, and with
    one scale for all channels. That is worse than not sparing it. The runtime would remove an Identity.
    """
    graph, nodes, names = model.graph, [], set()
    for node in graph.node:
        nodes.append(node)
        if node.name in spared and node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            result, node.output[0] = node.output[0], f"{node.output[0]}/spared"
            nodes.append(onnx.helper.make_node("Max", [node.output[0], _LOWEST], [result], f"{node.name}_shield"))
            names.add(nodes[-1].name)
    if names:
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(np.finfo(np.float32).min), _LOWEST))
        del graph.node[:]
        graph.node.extend(nodes)
    return names


def without_needless_rounding(
    quantized: OnnxFile, original: onnx.ModelProto, in_float: Collection[str], ending: Collection[str]
) -> OnnxFile:
    """The nodes `in_float` and those of the `ending` read exact tensors, and no constant is rounded while it runs."""
    model = ir.load(quantized.path)
    remaining = {node.name for node in model.graph}
    removed = [node for node in original.graph.node if node.op_type in _ACTIVATIONS and node.name not in remaining]
    clipped_by_rounding = {node.output[0] for node in removed}
    varying = _varying(model.graph)

    for node in model.graph:
        if node.op_type != "QuantizeLinear" or (exact := node.inputs[0]) is None or exact.name in clipped_by_rounding:
            continue
        uses = [use for back in node.outputs[0].consumers() for use in back.outputs[0].uses()]
        feeds_a_layer = any(reader.name not in ending for reader, _ in uses)
        is_convolved = (writer := exact.producer()) is not None and writer.op_type == "Conv"
        for reader, position in uses:
            # OpenVINO cannot load a sum or a product with a constant that is rounded in the graph.
            is_constant = exact not in varying and reader.op_type not in _LAYERS
            # A node runs in int8 only if nothing reads its exact result. That is not given up for a convolution
            # that later layers read too, nor for a reader that wants only the shape.
            stays_rounded = feeds_a_layer and (is_convolved or reader.op_type in _READ_NO_VALUES)
            if is_constant or reader.name in in_float or (reader.name in ending and not stays_rounded):
                reader.replace_input_with(position, exact)
    passes.RemoveUnusedNodesPass()(model)
    return OnnxFile.written(model)


def _varying(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that depend on the values of the inputs, and not only on their shapes."""
    found = set(graph.inputs)
    for node in graph:
        if node.op_type not in _READ_NO_VALUES and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
