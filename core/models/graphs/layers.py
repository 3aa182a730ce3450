"""The nodes of a graph that hold its weights and its work."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime

CONVOLUTIONS, PRODUCTS = ("Conv", "ConvTranspose"), ("Gemm", "MatMul", "Attention")
_ERRORS_ONLY = 3


def weighted_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    weights = {tensor.name for tensor in graph.initializer}
    return [node for node in graph.node if node.op_type in (*CONVOLUTIONS, *PRODUCTS) and node.input[1] in weights]


def name_layers(graph: onnx.GraphProto) -> None:
    """Names each such node /LAYER/OPERATOR, as the exporters do, so that a precision can spare it by LAYER."""
    taken = Counter[str]()
    for node in weighted_nodes(graph):
        words = (node.name or node.output[0]).removesuffix(f"/{node.op_type}").strip("/").replace("/", ".")
        layer = words.removeprefix("graph.").lstrip(".") or node.op_type
        taken[layer] += 1
        node.name = f"/{layer}/{node.op_type}" if taken[layer] == 1 else f"/{layer}#{taken[layer]}/{node.op_type}"


def layer_of(node: onnx.NodeProto) -> str:
    return node.name.split("/")[1]


def count_macs(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> Counter[str]:
    """Counts the multiply-accumulates of one call, by operator.

    Shapes are read in a real run, as inference loses them after a computed reshape.
    """
    nodes = [node for node in model.graph.node if node.op_type in (*CONVOLUTIONS, *PRODUCTS)]
    watched = list(dict.fromkeys(name for node in nodes for name in (*node.input[:2], node.output[0])))
    for name in watched:
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name}/shape"]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(f"{name}/shape", onnx.TensorProto.INT64, [None]))
    found = open_plain_session(model.SerializeToString(), 1).run([f"{name}/shape" for name in watched], arrays)
    shapes = {name: shape.tolist() for name, shape in zip(watched, found, strict=False)}

    macs = Counter[str]()
    for node in nodes:
        read, weight, written = (shapes[name] for name in (*node.input[:2], node.output[0]))
        if node.op_type in CONVOLUTIONS:
            macs[node.op_type] += math.prod(written if node.op_type == "Conv" else read) * math.prod(weight[1:])
        else:
            macs[node.op_type] += math.prod(read) * (weight if node.op_type == "Attention" else written)[-1]
    return macs


def open_plain_session(model: bytes | str, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERRORS_ONLY + 1  # A failure is raised anyway, and trying a small image may fail.
    # An idle session would otherwise spin, and take cores from the one being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
