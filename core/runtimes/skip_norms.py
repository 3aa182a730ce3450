"""Join each sum of a transformer's stream with the norm after it, as one of ONNX Runtime's operators."""

import onnx
from onnx import helper

_DOMAIN = "com.microsoft"


def fuse_skip_norms(model: onnx.ModelProto) -> None:
    """Changes `model`, whose types have been inferred.

    The runtime's own fusion passes over a sum that anything else reads, which in a pre-norm block is every sum.
    """
    graph = model.graph
    writers = {name: node for node in graph.node for name in node.output}
    ranks = {x.name: len(x.type.tensor_type.shape.dim) for x in graph.value_info}
    weights = {x.name for x in graph.initializer}

    def is_weight(name: str) -> bool:
        return name in weights or (name in writers and writers[name].op_type in ("Constant", "Identity"))

    def ends_a_branch(name: str) -> bool:
        """Such a tensor has the stream's whole shape, which the operator needs of its first input."""
        node = writers.get(name)
        if node and node.op_type in ("Add", "Mul") and any(map(is_weight, node.input)):
            return any(map(ends_a_branch, node.input))
        return bool(node and node.op_type == "MatMul")

    for norm in [node for node in graph.node if node.op_type == "LayerNormalization"]:
        total = writers.get(norm.input[0])
        settings = {x.name: helper.get_attribute_value(x) for x in norm.attribute}
        if not total or total.op_type != "Add" or settings["axis"] != -1 or any(map(is_weight, total.input)):
            continue
        branch, stream = sorted(total.input, key=ends_a_branch, reverse=True)
        # The fused node stands where the sum did, so its weights must exist by then.
        if ends_a_branch(branch) and ranks.get(branch) == ranks.get(stream) == 3 and weights >= {*norm.input[1:]}:
            inputs, outputs = [branch, stream, *norm.input[1:]], [norm.output[0], "", "", total.output[0]]
            fused = "SkipLayerNormalization"
            total.CopyFrom(
                helper.make_node(fused, inputs, outputs, norm.name, domain=_DOMAIN, epsilon=settings["epsilon"])
            )
            graph.node.remove(norm)
    if all(x.domain != _DOMAIN for x in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
