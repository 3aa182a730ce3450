"""Put a language model's rounded matrices into its file, in place of those in fp32."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from slimgate.core.base.errors import Fault
from slimgate.core.base.progress import quiet
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.grids import Grid
from slimgate.core.runtimes.scopes import scope_of, scopes
from slimgate.core.runtimes.tuning import Tuning
from slimgate.core.runtimes.writer import FLOAT, INT32, MICROSOFT, GraphWriter

_IN_INT8 = 4  # MatMulNBits' level of accuracy at which a CPU multiplies in whole numbers.


def pack_weights(exported: Bundle, grids: Mapping[str, Grid], by_token: bool) -> OnnxFile:
    """`grids` are by module. Modules that share one store it once."""
    assert exported.onnx is not None
    graph, modules = (model := ir.load(exported.onnx.path)).graph, scopes(exported, grids)
    is_standard = Tuning.of(exported.onnx).operators == "standard"
    packer, left = Packer(GraphWriter("packed_"), by_token, is_standard), set(grids)
    for node in list(graph):
        if node.op_type in ("MatMul", "Gather") and (name := modules.get(scope_of(node.name))):
            with packer.op.within(name):
                x, write = (0, packer.product) if node.op_type == "MatMul" else (1, packer.lookup)
                result = write(node.inputs[x], name, grids[name])
            graph.insert_before(node, packer.op.nodes)
            packer.op.nodes = []
            old = node.outputs[0]
            old.replace_all_uses_with(result, replace_graph_outputs=True)
            graph.remove(node, safe=True)
            result.name, result.shape = old.name, old.shape
            left.discard(name)
    if left:
        raise Fault(f"The file has no product with the weights of {min(left)}, so they cannot be rounded.")
    for constant in packer.op.constants.values():
        graph.register_initializer(constant)
    if any(node.domain == MICROSOFT for node in graph):
        graph.opset_imports[MICROSOFT] = 1
    with quiet():
        passes.RemoveUnusedNodesPass()(model)
    return OnnxFile.written(model, 0 if exported.onnx.must_split else math.inf)


class Packer:
    def __init__(self, op: GraphWriter, by_token: bool, standard: bool = False) -> None:
        self.op, self._by_token, self._standard = op, by_token, standard
        self._owners: dict[int, str] = {}
        self._rounded: dict[Any, tuple[ir.Value, ir.Value]] = {}

    def product(self, x: Any, name: str, grid: Grid) -> ir.Value:
        op, name = self.op, self._owners.setdefault(id(grid), name)
        if self._by_token:
            return self._integer_product(x, name, grid)
        outputs, inputs = grid.codes.shape
        zeros = [op.constant(f"{name}.zeros", _paired(grid.zeros.numpy()))] if grid.bits == 4 else []
        sizes = {"K": inputs, "N": outputs, "bits": grid.bits, "block_size": grid.block, "accuracy_level": _IN_INT8}
        return op.MatMulNBits(x, self._codes(name, grid), self._steps(name, grid), *zeros, domain=MICROSOFT, **sizes)

    def lookup(self, ids: Any, name: str, grid: Grid) -> ir.Value:
        """Looks up packed rows with arithmetic on floats, which every provider has."""
        op, name = self.op, self._owners.setdefault(id(grid), name)
        codes, steps = (
            op.Cast(op.Gather(self._codes(name, grid), ids), to=FLOAT),
            op.Gather(self._steps(name, grid), ids),
        )
        if self._by_token:
            return op.Mul(op.Mul(codes, steps), self._unsmoothing(name, grid))
        zeros: Any = 128.0
        if grid.bits == 4:
            second = op.Floor(op.Div(codes := op.Unsqueeze(codes, [4]), 16.0))
            codes = op.Reshape(op.Concat(op.Sub(codes, op.Mul(second, 16.0)), second, axis=4), [0, 0, 0, -1])
            table = op.constant(f"{name}.unpaired_zeros", grid.zeros.numpy()[..., None])
            zeros = op.Cast(op.Gather(table, ids), to=FLOAT)
        rows = op.Reshape(op.Mul(op.Sub(codes, zeros), op.Unsqueeze(steps, [3])), [0, 0, -1])
        return op.Slice(rows, [0], [width], [2]) if (width := grid.codes.shape[1]) % grid.block else rows

    def _integer_product(self, x: ir.Value, name: str, grid: Grid) -> ir.Value:
        """Each token has a scale of its own, so neither a huge one nor the rest of the batch changes another."""
        op, middle = self.op, np.uint8(128)
        if x not in self._rounded:  # Layers that read one tensor share their smoothing.
            smooth = op.Mul(x, self._unsmoothing(name, grid))
            step = op.Add(op.Mul(op.ReduceMax(op.Abs(smooth), [-1]), 1 / 127), 1e-7)
            self._rounded[x] = op.QuantizeLinear(op.Div(smooth, step), 1.0, middle, dtype=ir.DataType.UINT8), step
        (codes, step), weight = self._rounded[x], op.Transpose(self._codes(name, grid))
        steps = op.Squeeze(self._steps(name, grid), [1])
        if self._standard:
            return op.Mul(op.Mul(op.Cast(op.MatMulInteger(codes, weight, middle, dtype=INT32), to=FLOAT), steps), step)
        return op.Mul(op.MatMulIntegerToFloat(codes, weight, 1.0, steps, middle, domain=MICROSOFT, dtype=FLOAT), step)

    def _codes(self, name: str, grid: Grid) -> ir.Value:
        if self._by_token:
            return self.op.constant(f"{name}.codes", (grid.codes ^ 128).view(torch.int8).numpy())
        codes, lacking = grid.codes.numpy(), -grid.codes.shape[1] % grid.block
        codes = np.pad(codes, [(0, 0), (0, lacking)]) if lacking else codes
        codes = _paired(codes) if grid.bits == 4 else codes
        return self.op.constant(f"{name}.codes", codes.reshape(*grid.steps.shape, -1))

    def _steps(self, name: str, grid: Grid) -> ir.Value:
        return self.op.constant(f"{name}.steps", grid.steps.numpy())

    def _unsmoothing(self, name: str, grid: Grid) -> ir.Value:
        factors = torch.ones(grid.codes.shape[1]) if grid.smoothing is None else 1 / grid.smoothing
        return self.op.constant(f"{name}.unsmoothing", factors.numpy())


def _paired(codes: np.ndarray) -> np.ndarray:
    """Two in each byte, with the first in the low bits."""
    codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
    return codes[:, ::2] | codes[:, 1::2] << 4
