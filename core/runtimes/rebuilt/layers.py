"""The nodes of a rebuilt model's layers, in one graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from slimgate.core.models.onnx_file import IR_VERSION, OPSET
from slimgate.core.runtimes.grids import Grid
from slimgate.core.runtimes.packed import Packer
from slimgate.core.runtimes.rebuilt.merging import Frames
from slimgate.core.runtimes.rebuilt.parts import Parts, Silence, decoder_layers
from slimgate.core.runtimes.writer import FLOAT, INT64, MICROSOFT, GraphWriter
from slimgate.core.structure.rebuilt.models import Positions
from slimgate.core.structure.rebuilt.transformer import Attention, FrameConv, Mlp, Stack

# From an attention and its input to the values that it has mixed.
Attend = Callable[[Attention, ir.Value], ir.Value]
_NO_WEIGHT = 1e-30  # A cluster that lies wholly inside the window gets this weight. Its logarithm is finite.


class LayerWriter:
    def __init__(self, model: nn.Module, parts: Parts) -> None:
        self.op, self._parts = GraphWriter(), parts
        self.names = {module: name for name, module in model.named_modules()}
        self._stepwise, self._rounded = decoder_layers(model), dict[ir.Value, Any]()
        self._in_blocks, self._by_token = Packer(self.op, by_token=False), Packer(self.op, by_token=True)

    def finished(self, name: str, inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
        graph = ir.Graph(
            inputs,
            outputs,
            nodes=self.op.nodes,
            initializers=list(self.op.constants.values()),
            opset_imports={"": OPSET, MICROSOFT: 1},
            name=name,
        )
        return ir.Model(graph, ir_version=IR_VERSION, producer_name="slimgate")

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """Gives the size of an axis, as a vector of one number."""
        return self.op.Shape(x, start=axis, end=axis + 1)

    def linear(self, layer: Any, x: ir.Value) -> ir.Value:
        if isinstance(layer, nn.Sequential):  # It is factored.
            return self.linear(layer[1], self.linear(layer[0], x))
        with (op := self.op).within(name := self.names[layer]):
            grid = self._parts.grids.get(name)
            y = (
                self.product(x, name, grid, name in self._stepwise)
                if grid
                else op.MatMul(x, op.weight(f"{name}.weight", layer.weight.T))
            )
            return y if layer.bias is None else op.Add(y, op.weight(f"{name}.bias", layer.bias))

    def product(self, x: ir.Value, name: str, grid: Grid, in_one_range: bool = False) -> ir.Value:
        """Multiplies by rounded weights. In int8, each token has a range of its own.

        For a decoding step's few, one range is as good and faster.
        """
        if not (grid.by_row and in_one_range):
            return (self._by_token if grid.by_row else self._in_blocks).product(x, name, grid)
        op = self.op
        if x not in self._rounded:  # Layers that read one tensor share their smoothing.
            smooth = x if grid.smoothing is None else op.Mul(x, op.weight(f"{name}.unsmoothing", 1 / grid.smoothing))
            codes, step, zero = self._rounded[x] = op.DynamicQuantizeLinear(smooth, outputs=3)
            codes.dtype = zero.dtype = ir.DataType.UINT8
        codes, step, zero = self._rounded[x]
        weight = op.constant(f"{name}.codes", (grid.codes ^ 128).view(torch.int8).T.contiguous().numpy())
        steps = op.weight(f"{name}.steps", grid.steps[:, 0])
        return op.MatMulIntegerToFloat(codes, weight, step, steps, zero, domain=MICROSOFT, dtype=FLOAT)

    def rows(self, name: str, table: torch.Tensor, ids: ir.Value) -> ir.Value:
        """Looks up the rows of a table, which is rounded if the parts have a grid of this name."""
        if grid := self._parts.grids.get(name):
            return self._in_blocks.lookup(ids, name, grid)
        return self.op.Gather(self.op.weight(f"{name}.rows", table), ids)

    def norm(self, norm: Any, x: ir.Value) -> ir.Value:
        if isinstance(norm, nn.Identity):
            return x
        with (op := self.op).within(name := self.names[norm]):
            gain = op.weight(f"{name}.weight", norm.weight)
            if isinstance(norm, nn.RMSNorm):
                return op.SimplifiedLayerNormalization(x, gain, axis=-1, epsilon=norm.eps)
            return op.LayerNormalization(x, gain, op.weight(f"{name}.bias", norm.bias), axis=-1, epsilon=norm.eps)

    def stack(self, stack: Stack, x: ir.Value, attend: Attend, frames: Frames | None = None) -> ir.Value:
        """The `frames` of an encoder may merge before each MLP."""
        x = self.norm(stack.first_norm, x)
        layer: Any
        for layer in stack.layers:
            if frames and frames.are_merging and isinstance(layer.branch, Mlp):
                x = frames.merged(x, self.norm(layer.norm, x) if layer.norms_first else x)
            branch, given = layer.branch, self.norm(layer.norm, x) if layer.norms_first else x
            if isinstance(branch, Attention):
                x = self.op.Add(x, self.linear(branch.output, attend(branch, given)))
            elif isinstance(branch, Mlp):
                x = self.op.Add(x, self._mlp(branch, given))
            x = x if layer.norms_first else self.norm(layer.norm, x)
        return self.norm(stack.last_norm, x)

    def _mlp(self, mlp: Mlp, x: ir.Value) -> ir.Value:
        op, hidden = self.op, self.linear(mlp.first, x)
        if mlp.activation == "silu":
            hidden = op.Mul(hidden, op.Sigmoid(hidden))
        elif mlp.activation == "relu":
            hidden = op.Relu(hidden)
        else:
            hidden = op.Gelu(hidden, approximate="tanh" if mlp.activation == "gelu_tanh" else "none")
        return self.linear(mlp.last, hidden if mlp.factor is None else op.Mul(hidden, self.linear(mlp.factor, x)))

    def positioned(self, positions: Positions, x: ir.Value, start: Any) -> tuple[ir.Value, ir.Value | None]:
        """Writes what `Positions.forward` computes. `start` is a vector of one number."""
        op, name = self.op, self.names[positions]
        end = op.Add(self.size(x, 1), start)
        if positions.table is not None:
            return op.Add(x, op.Slice(op.weight(f"{name}.weight", positions.table.weight), start, end, [0])), None
        assert positions.buckets is not None
        keys, reach = op.Range(0, op.Squeeze(end), 1), len(positions.buckets) // 2
        distances = op.Sub(keys, op.Unsqueeze(op.Slice(keys, start, end), [1]))
        buckets = op.constant(f"{name}.buckets", positions.buckets.numpy())
        return x, op.Gather(buckets, op.Add(op.Clip(distances, -reach, reach), reach))

    def position_bias(self, attention: Attention, buckets: ir.Value | None) -> ir.Value | None:
        if attention.position_bias is None:
            return None
        table = self.op.weight(f"{self.names[attention]}.position_bias", attention.position_bias.T[None])
        return self.op.Gather(table, buckets, axis=2)

    def attention(self, attention: Attention, *inputs: ir.Value | None, **attributes: int) -> Any:
        """The inputs are query, key, value and bias, and then the cached keys and values if there are any."""
        query, key, value, bias, *past = inputs
        given = [query, key, value, None, None, bias, *past]
        with self.op.within(self.names[attention]):
            sizes = {"num_heads": attention.heads, "scale": attention.scale, "outputs": 1 + len(past)}
            return self.op.MultiHeadAttention(*given, domain=MICROSOFT, **sizes, **attributes)

    def keys_and_values(
        self, attention: Attention, states: ir.Value, frames: Frames
    ) -> tuple[Any, Any, ir.Value | None]:
        """Gives the keys and values, followed by those of the silence if the attention has a summary of that.

        The third is a bias for each head and key.
        """
        op, name = self.op, self.names[attention]
        keys, values = self.linear(attention.key, states), self.linear(attention.value, states)
        if bias := frames.bias():
            bias = op.Expand(bias, [1, attention.heads, 1, 1])
        if not (silence := self._parts.silences.get(name)):
            return keys, values, bias

        def extended(own: ir.Value, part: str, silent: torch.Tensor) -> ir.Value:
            return op.Concat(own, op.weight(f"{name}.silent_{part}", silent.transpose(0, 1).flatten(1)[None]), axis=1)

        bias = bias or op.ConstantOfShape(op.Concat([1, attention.heads, 1], self.size(states, 1), axis=0), dtype=FLOAT)
        bias = op.Concat(bias, self._silence_bias(name, silence, frames.first_count), axis=3)
        return extended(keys, "keys", silence.keys), extended(values, "values", silence.values), bias

    def _silence_bias(self, name: str, silence: Silence, window: ir.Value) -> ir.Value:
        """A cluster weighs as much as its positions beyond the window would. So a full window gets none of them."""
        op, (heads, positions) = self.op, silence.clusters.shape
        is_beyond = op.GreaterOrEqual(op.Range(0, positions, 1), window)
        members = op.Expand(op.Cast(is_beyond, to=FLOAT), [heads, positions])
        clusters = op.Cast(op.constant(f"{name}.silent_clusters", silence.clusters.to(torch.uint8).numpy()), to=INT64)
        none = op.ConstantOfShape([heads, silence.keys.shape[1]], dtype=FLOAT)
        counts = op.ScatterElements(none, clusters, members, axis=1, reduction="add")
        return op.Unsqueeze(op.Log(op.Add(counts, _NO_WEIGHT)), [0, 2])

    def for_each_query(self, bias: ir.Value | None, query: ir.Value) -> ir.Value | None:
        return bias and self.op.Expand(bias, self.op.Concat([1, 1], self.size(query, 1), [1], axis=0))

    def encoder(
        self, stack: Stack, x: ir.Value, buckets: ir.Value | None = None, kept: float = 1.0
    ) -> tuple[ir.Value, Frames]:
        """Its states, of which the share `kept` is left, and what has become of its frames."""
        merges = sum(isinstance(module, Mlp) for module in stack.modules())
        frames = Frames(self.op, x, kept ** (1 / max(1, merges)))

        def attend(attention: Attention, x: ir.Value) -> ir.Value:
            query, (keys, values, bias) = self.linear(attention.query, x), self.keys_and_values(attention, x, frames)
            bias = self.for_each_query(bias, query) or self.position_bias(attention, buckets)
            return self.attention(attention, query, keys, values, bias)

        return self.stack(stack, x, attend, frames), frames

    def convolution(self, conv: FrameConv, x: ir.Value) -> ir.Value:
        op = self.op
        if conv.padding:
            x = op.Pad(x, [conv.padding, conv.padding], None, [1])
        starts = op.Range(0, op.Squeeze(op.Sub(self.size(x, 1), conv.size - 1)), conv.stride)
        frames = op.Add(op.Unsqueeze(starts, [1]), np.arange(conv.size))
        windows = op.Reshape(op.Gather(x, frames, axis=1), [0, 0, -1])
        if isinstance(conv.norm, nn.InstanceNorm1d):
            return op.Gelu(self._standardised_product(conv, windows))
        return op.Gelu(self.norm(conv.norm, self.linear(conv.linear, windows)))

    def _standardised_product(self, conv: Any, windows: ir.Value) -> ir.Value:
        """Each channel's variance over time follows from the few samples of a window, so the norm joins the weights."""
        op, name = self.op, self.names[conv]
        weight = op.weight(f"{name}.weight", conv.linear.weight.T)
        centred = op.Sub(windows, op.ReduceMean(windows, [1]))
        products = op.MatMul(op.Transpose(centred, perm=[0, 2, 1]), centred)
        covariance = op.Div(products, op.Cast(self.size(windows, 1), to=FLOAT))
        variance = op.ReduceSum(op.Mul(op.MatMul(covariance, weight), weight), [1])
        gain = op.Div(op.weight(f"{name}.gain", conv.norm.weight), op.Sqrt(op.Add(variance, conv.norm.eps)))
        return op.Add(op.MatMul(centred, op.Mul(weight, gain)), op.weight(f"{name}.shift", conv.norm.bias))
