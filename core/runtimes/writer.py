"""Write ONNX nodes by hand. Numbers and arrays become constants, and each node is named after its module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

if TYPE_CHECKING:  # The process that measures a runtime's memory does not wait for it.
    import torch

MICROSOFT = "com.microsoft"
FLOAT, INT32, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL

_RESULTS = {"Shape": INT64} | dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "LessOrEqual"), BOOL)


def tensor(name: str, dtype: ir.DataType, shape: list[int | str] | None = None) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=None if shape is None else ir.Shape(shape))


class GraphWriter:
    """`op.Add(x, 1.0)` adds a node. Its results have the type of its first input, unless `dtype` says otherwise."""

    def __init__(self, mark: str = "") -> None:
        """`mark` keeps the names apart from those of a graph that exists."""
        self.nodes: list[ir.Node] = []
        self.constants: dict[str, ir.Value] = {}
        self._scope, self._mark, self._numbers = "", mark, count()

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        def add(*inputs: Any, outputs: int = 1, domain: str = "", dtype: Any = None, **attributes: Any) -> Any:
            given = [x if x is None or isinstance(x, ir.Value) else self._literal(x) for x in inputs]
            name = f"/{self._scope}/{kind}_{self._mark}{next(self._numbers)}"
            dtype = dtype or attributes.get("to") or _RESULTS.get(kind) or getattr(given[0], "dtype", None) or FLOAT
            results = [tensor(f"{name}:{number}", dtype) for number in range(outputs)]
            self.nodes.append(ir.node(kind, given, attributes, domain=domain, outputs=results, name=name))
            return results if outputs > 1 else results[0]

        return add

    @contextmanager
    def within(self, module: str) -> Iterator[None]:
        outer, self._scope = self._scope, module
        yield
        self._scope = outer

    def branch(self, write: Callable[[], list[ir.Value]]) -> ir.Graph:
        outer, self.nodes = self.nodes, []
        results = write()
        inner, self.nodes = self.nodes, outer
        return ir.Graph([], results, nodes=inner, name=f"branch_{next(self._numbers)}")

    def constant(self, name: str, content: Any) -> ir.Value:
        if name not in self.constants:
            held: Any = content if isinstance(content, ir.LazyTensor) else ir.tensor(content, name=name)
            self.constants[name] = ir.Value(
                name=name, type=ir.TensorType(held.dtype), shape=held.shape, const_value=held
            )
        return self.constants[name]

    def weight(self, name: str, weight: "torch.Tensor") -> ir.Value:
        """Adds a weight in fp32. It is converted only when the file is saved, and then forgotten."""

        def read() -> ir.Tensor:
            return ir.Tensor(weight.detach().float().contiguous().numpy())

        return self.constant(name, ir.LazyTensor(read, FLOAT, ir.Shape(weight.shape), name=name))

    def _literal(self, value: Any) -> ir.Value:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self.constant(f"{self._mark}{array.dtype}:{array.tolist()}", array)
