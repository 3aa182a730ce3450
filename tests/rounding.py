"""Run an fp16 file on a CPU as a GPU would, with every result rounded.

The CPU provider has few fp16 kernels, and keeps fp32 between the nodes that lack one. That would hide an overflow.
"""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def open_rounding(file):
    model = onnx.load(file.path)
    graph, nodes = model.graph, []
    halves = {x.name for x in graph.value_info if x.type.tensor_type.elem_type == TensorProto.FLOAT16}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in graph.node:
        rounded = [name for name in node.output if name in halves]
        node.output[:] = [f"{name}/exact" if name in rounded else name for name in node.output]
        if node.op_type == "Cast" and rounded:
            next(x for x in node.attribute if x.name == "to").i = TensorProto.FLOAT
        nodes.append(node)
        for name in rounded:
            nodes.append(helper.make_node("Cast", [f"{name}/exact"], [f"{name}/rounded"], to=TensorProto.FLOAT16))
            nodes.append(helper.make_node("Cast", [f"{name}/rounded"], [name], to=TensorProto.FLOAT))
    graph = helper.make_graph(nodes, "rounding", graph.input, graph.output, graph.initializer)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    model = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
