"""Causal attention over a cache, in three forms that give the same values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from slimgate.core.models.fused_attention import HIDDEN
from slimgate.core.runtimes.writer import FLOAT, INT32, MICROSOFT, GraphWriter

Pair = tuple[ir.Value, ir.Value]
# ONNX Runtime picks its CUTLASS kernel by the number of queries, and that kernel then refuses a bias whose rows are not
# aligned in memory. Rows of a multiple of so many keys always are.
_KEY_MULTIPLE = 8


@dataclass(frozen=True)
class Heads:
    groups: int  # Keys and values have so many heads.
    shared: int  # Queries in each group.
    size: int
    scale: float
    window: int | None


class Tokens:
    """What all layers need to know of a call's tokens. Each part is written once, when it is first read."""

    def __init__(self, op: GraphWriter, ids: ir.Value, mask: ir.Value) -> None:
        self._op, self._mask = op, mask
        self.batch, self.new = op.Shape(ids, start=0, end=1), op.Shape(ids, start=1)
        self.total = op.Shape(mask, start=1)
        self._cached = op.Sub(self.total, self.new)
        # Padding takes no position, so it may stand anywhere.
        self.positions = self._of_new(op.Mul(op.Sub(op.CumSum(mask, 1), 1), mask), axis=1)
        self._biases: dict[tuple[int | None, bool], ir.Value] = {}

    def _of_new(self, x: ir.Value, axis: int) -> ir.Value:
        return self._op.Slice(x, self._cached, self.total, [axis])

    def bias(self, window: int | None, aligned: bool = False) -> ir.Value:
        """Gives the attention's bias as (batch, 1, new token, token).

        If `aligned`, it also hides the keys that `align` adds.
        """
        op = self._op
        if (window, aligned) not in self._biases:
            with op.within("mask"):
                places = op.Range(0, op.Squeeze(self.total), 1)
                own = op.Unsqueeze(self._of_new(places, axis=0), [1])
                visible = op.LessOrEqual(places, own)
                visible = op.And(visible, op.Greater(places, op.Sub(own, window))) if window else visible
                visible = op.Cast(op.And(visible, op.Unsqueeze(op.Greater(self._mask, 0), [1, 2])), to=FLOAT)
                if aligned:
                    visible = self.align(visible, axis=3)
                self._biases[window, aligned] = op.Mul(op.Sub(1.0, visible), HIDDEN)
        return self._biases[window, aligned]

    def align(self, x: ir.Value, axis: int) -> ir.Value:
        """Appends zeros along the tokens of a tensor with four axes."""
        amounts = np.zeros(8, np.int64)  # The padding before each axis comes first, and then that after each.
        amounts[4 + axis] = 1
        return self._op.Pad(x, self._op.Mul(self._missing_keys, amounts))

    @cached_property
    def _missing_keys(self) -> ir.Value:
        op = self._op
        rounded_up = op.Mul(op.Div(op.Add(self.total, _KEY_MULTIPLE - 1), _KEY_MULTIPLE), _KEY_MULTIPLE)
        return op.Sub(rounded_up, self.total)

    @cached_property
    def rows(self) -> ir.Value:
        """A number for each new token of the batch."""
        op = self._op
        return op.Reshape(op.Range(0, op.Squeeze(op.Mul(self.batch, self.new)), 1), op.Shape(self.positions))

    @cached_property
    def lengths(self) -> Pair:
        """Gives the lengths as GroupQueryAttention takes them.

        The bias hides the padding, so all rows count as full.
        """
        op = self._op
        total = op.Cast(self.total, to=INT32)
        return op.Expand(op.Cast(op.Sub(self.total, 1), to=INT32), self.batch), op.Squeeze(total)

    @cached_property
    def suit_the_cache(self) -> ir.Value:
        """GroupQueryAttention refuses several rows of several tokens after a cache."""
        op = self._op
        return op.Or(op.Or(op.Equal(self.batch, 1), op.Equal(self.new, 1)), op.Equal(self._cached, 0))


def attend(
    op: GraphWriter, operators: str, tokens: Tokens, heads: Heads, projected: list[Any], past: Pair
) -> list[Any]:
    """Takes query, key and value as (batch, token, channel), and gives the mixed values and the longer cache."""
    if operators == "fused":
        return _multi_head(op, tokens, heads, projected, past)
    bias = tokens.bias(heads.window)
    if operators != "cached":
        return _spelled_out(op, heads, projected, past, bias)
    inputs = [*projected, *past, *tokens.lengths, None, None, None, bias]
    counts = {"num_heads": heads.groups * heads.shared, "kv_num_heads": heads.groups}
    return op.If(
        tokens.suit_the_cache,
        outputs=3,
        dtype=FLOAT,
        then_branch=op.branch(
            lambda: op.GroupQueryAttention(*inputs, outputs=3, domain=MICROSOFT, scale=heads.scale, **counts)
        ),
        else_branch=op.branch(lambda: _spelled_out(op, heads, projected, past, bias)),
    )


def _appended(op: GraphWriter, heads: Heads, projected: list[Any], past: Pair) -> list[Any]:
    fresh = (op.Transpose(op.Reshape(x, [0, 0, heads.groups, heads.size]), perm=[0, 2, 1, 3]) for x in projected[1:])
    return [op.Concat(old, new, axis=2) for old, new in zip(past, fresh, strict=True)]


def _spelled_out(op: GraphWriter, heads: Heads, projected: list[Any], past: Pair, bias: ir.Value) -> list[Any]:
    """Queries broadcast over the keys that they share, so the cache is never repeated."""
    keys, values = _appended(op, heads, projected, past)
    query = op.Reshape(op.Mul(projected[0], heads.scale), [0, 0, heads.groups, heads.shared, heads.size])
    turned = op.Unsqueeze(op.Transpose(keys, perm=[0, 1, 3, 2]), [2])
    scores = op.Add(op.MatMul(op.Transpose(query, perm=[0, 2, 3, 1, 4]), turned), op.Unsqueeze(bias, [2]))
    mixed = op.MatMul(op.Softmax(scores, axis=-1), op.Unsqueeze(values, [2]))
    return [op.Reshape(op.Transpose(mixed, perm=[0, 3, 1, 2, 4]), [0, 0, -1]), keys, values]


def _multi_head(op: GraphWriter, tokens: Tokens, heads: Heads, projected: list[Any], past: Pair) -> list[Any]:
    """Writes attention for CUDA, where GroupQueryAttention has no fp32 kernel.

    Queries that share a key are laid along the tokens.
    """
    keys, values = _appended(op, heads, projected, past)
    groups, shared, size = heads.groups, heads.shared, heads.size
    query = op.Transpose(op.Reshape(projected[0], [0, 0, groups, shared, size]), perm=[0, 3, 1, 2, 4])
    bias = op.Tile(tokens.bias(heads.window, aligned=True), [1, 1, shared, 1])
    aligned = [tokens.align(x, axis=2) for x in (keys, values)]
    inputs = [op.Reshape(query, [0, -1, groups * size]), *aligned, None, None, bias]
    mixed = op.MultiHeadAttention(*inputs, domain=MICROSOFT, num_heads=groups, scale=heads.scale)
    mixed = op.Transpose(op.Reshape(mixed, [0, shared, -1, groups, size]), perm=[0, 2, 3, 1, 4])
    return [op.Reshape(mixed, [0, 0, -1]), keys, values]
