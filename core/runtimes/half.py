"""Turn an fp32 graph into one that computes in fp16 wherever that is safe. Its inputs and outputs stay in fp32.

ONNX Runtime's converter sends every tensor through fp16, even one between two nodes that it was told to spare.
"""

from collections.abc import Collection, Iterator

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST

_ALWAYS_FULL = frozenset({*DEFAULT_OP_BLOCK_LIST, "Resize", "If", "Loop", "Scan"})
_AS_THEIR_INPUT = ("GatherND", "Shape", "Slice")  # They compute nothing, so a cast before them would be wasted.
_SMALLEST, _LARGEST = float(np.finfo(np.float16).smallest_subnormal), float(np.finfo(np.float16).max)


def to_half(model: onnx.ModelProto, spared: Collection[str]) -> onnx.ModelProto:
    """Changes `model`, whose types have been inferred. The nodes named in `spared` stay in fp32."""
    _Conversion(model.graph, {*spared, *_delicate_nodes(model.graph)}).run()
    return model


def _delicate_nodes(graph: onnx.GraphProto) -> list[str]:
    """Finds spelled-out norms, whose squares overflow, and rotary angles, which fp16 rounds to whole radians."""
    scopes = {node.name: node.name.rpartition("/")[0] for node in graph.node}
    squaring = {scopes[x.name] for x in graph.node if x.op_type == "Pow" or (x.op_type == "Mul" and _is_square(x))}
    averaging = {scopes[x.name] for x in graph.node if x.op_type in ("ReduceMean", "ReduceSum")}
    delicate = (squaring & averaging) | {scopes[x.name] for x in graph.node if x.op_type in ("Cos", "Sin")}
    return [name for name, scope in scopes.items() if scope in delicate]


def _is_square(node: NodeProto) -> bool:
    return node.input[0] == node.input[1]


def _half(name: str) -> str:
    return f"{name}/fp16"


class _Conversion:
    """A tensor's own name always stands for it in fp32. Either form is cast from the other when it is first read."""

    def __init__(self, graph: onnx.GraphProto, spared: set[str]) -> None:
        self._graph, self._spared = graph, spared
        self._values = {x.name: x for x in (*graph.value_info, *graph.input, *graph.output)}
        self._types = {name: x.type.tensor_type.elem_type for name, x in self._values.items()}
        self._types |= {x.name: x.data_type for x in graph.initializer}
        self._constants = {x.name: x for x in graph.initializer if x.data_type == TensorProto.FLOAT}
        self._nodes: list[NodeProto] = []
        self._in_half: set[str] = set()
        self._only_in_half: set[str] = set()
        self._half_constants: list[TensorProto] = []

    def run(self) -> None:
        graph = self._graph
        for node in graph.node:
            if self._is_constant(node):
                self._constants[node.output[0]] = self._constants[node.input[0]] if node.input else _value(node)
            if self._takes_half(node):
                self._convert(node)
            else:
                for name in _read_by(node):
                    self._need_full(name)
            self._nodes.append(node)
        for output in graph.output:
            self._need_full(output.name)
        self._rewrite()

    def _is_constant(self, node: NodeProto) -> bool:
        """The exporter stores equal weights once, behind Identity nodes."""
        if node.op_type == "Identity":
            return node.input[0] in self._constants
        return node.op_type == "Constant" and _value(node).data_type == TensorProto.FLOAT

    def _floats(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self._types.get(name) == TensorProto.FLOAT]

    def _takes_half(self, node: NodeProto) -> bool:
        floats = self._floats(node.input)
        if not floats or node.op_type in _ALWAYS_FULL or node.name in self._spared or self._is_constant(node):
            return False
        if node.op_type in _AS_THEIR_INPUT:
            return floats[0] in self._in_half
        weights = (numpy_helper.to_array(self._constants[name]) for name in floats if name in self._constants)
        known = all(self._types.get(name) for name in (*node.input, *node.output) if name)
        return known and all(np.abs(x[np.isfinite(x)]).max(initial=0) <= _LARGEST for x in weights)

    def _convert(self, node: NodeProto) -> None:
        read, written = self._floats(node.input), self._floats(node.output)
        for name in read:
            self._need_half(name)
        node.input[:] = [_half(name) if name in read else name for name in node.input]
        node.output[:] = [_half(name) if name in written else name for name in node.output]
        self._in_half.update(written)
        self._only_in_half.update(written)
        if node.op_type == "Cast" and written:
            next(attribute for attribute in node.attribute if attribute.name == "to").i = TensorProto.FLOAT16

    def _need_half(self, name: str) -> None:
        if name in self._in_half:
            return
        self._in_half.add(name)
        if name in self._constants:
            exact = numpy_helper.to_array(self._constants[name])
            # An epsilon must not become zero.
            rounded = np.asarray(np.sign(exact) * np.maximum(np.abs(exact), _SMALLEST), np.float16)
            self._half_constants.append(numpy_helper.from_array(rounded, _half(name)))
        else:
            self._nodes.append(helper.make_node("Cast", [name], [_half(name)], _half(name), to=TensorProto.FLOAT16))

    def _need_full(self, name: str) -> None:
        if name in self._only_in_half:
            self._only_in_half.remove(name)
            self._nodes.append(helper.make_node("Cast", [_half(name)], [name], f"{name}/fp32", to=TensorProto.FLOAT))

    def _rewrite(self) -> None:
        graph, nodes = self._graph, []
        read = {x.name for x in graph.output}
        for node in reversed(self._nodes):
            if read.intersection(node.output):
                read.update(_read_by(node))
                nodes.append(NodeProto.FromString(node.SerializeToString()))
        values = [x for x in graph.value_info if x.name in read]
        for name in sorted(self._in_half & self._values.keys() - self._constants.keys()):
            values.append(helper.make_value_info(_half(name), self._values[name].type))
            values[-1].type.tensor_type.elem_type = TensorProto.FLOAT16
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in read:
                del graph.initializer[index]
        graph.initializer.extend(self._half_constants)
        graph.ClearField("node")
        graph.node.extend(reversed(nodes))
        graph.ClearField("value_info")
        graph.value_info.extend(values)


def _value(constant: NodeProto) -> TensorProto:
    return constant.attribute[0].t


def _read_by(node: NodeProto) -> Iterator[str]:
    """A branch or a loop also reads the tensors around it."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)
