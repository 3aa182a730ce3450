"""Store an encoder's embedding tables in int8. They are most of a small model's file, and a lookup costs no time."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from slimgate.core.models.onnx_file import drop_value_info

_LEAST_VALUES = 2**18  # A smaller table saves under a megabyte.
_LEVELS = 127


def large_tables(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """The matrices of which only rows are looked up."""
    other_uses = set()
    for node in graph.node:
        is_lookup = node.op_type == "Gather" and not any(attribute.i for attribute in node.attribute)
        other_uses.update(node.input[1:] if is_lookup else node.input)
    matrices = (x for x in graph.initializer if len(x.dims) == 2 and x.data_type == x.FLOAT)
    return [x for x in matrices if math.prod(x.dims) >= _LEAST_VALUES and x.name not in other_uses]


def round_tables(graph: onnx.GraphProto) -> None:
    """Each row gets a scale of its own, and only the rows that are looked up return to floats."""
    names = set()
    for table in large_tables(graph):
        rows, name = numpy_helper.to_array(table), table.name
        scales = np.abs(rows).max(1, keepdims=True).clip(1e-12) / _LEVELS
        table.CopyFrom(numpy_helper.from_array((rows / scales).round().astype(np.int8), name))
        graph.initializer.append(numpy_helper.from_array(scales.astype(np.float32), f"{name}/scales"))
        names.add(name)

    nodes = []
    for node in graph.node:
        if node.op_type != "Gather" or node.input[0] not in names:
            nodes.append(node)
            continue
        (table_name, ids), (found,) = node.input, node.output
        nodes += [
            helper.make_node("Gather", [table_name, ids], [f"{found}/codes"], node.name),
            helper.make_node("Gather", [f"{table_name}/scales", ids], [f"{found}/scales"], f"{node.name}_scales"),
            helper.make_node(
                "Cast", [f"{found}/codes"], [f"{found}/floats"], f"{node.name}_cast", to=onnx.TensorProto.FLOAT
            ),
            helper.make_node("Mul", [f"{found}/floats", f"{found}/scales"], [found], f"{node.name}_product"),
        ]
    del graph.node[:]
    graph.node.extend(nodes)
    drop_value_info(graph, names)  # It would still say float.
