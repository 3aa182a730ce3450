"""Merge neighbouring frames of speech that are alike, such as those of a pause or a long vowel.

This is token merging (Bolya et al., 2023) among neighbours. A merged frame counts in each attention for as many as it
stands for. A fixed share merges, so a request's time depends only on its length.
"""

import onnx_ir as ir

from slimgate.core.runtimes.writer import BOOL, FLOAT, INT64, GraphWriter

_END = 2**62


class Frames:
    """The frames of one source, on their way through an encoder."""

    def __init__(self, op: GraphWriter, first: ir.Value, kept_by_each_merge: float) -> None:
        self._op, self._merged_share = op, 1 - kept_by_each_merge
        self.first_count = op.Shape(first, start=1, end=2)
        self._sizes: ir.Value | None = None  # How many of the first frames each stands for.

    @property
    def are_merging(self) -> bool:
        return self._merged_share > 0

    def bias(self) -> ir.Value | None:
        """Gives the bias for each key of an attention, so that a merged frame counts for all that it stands for."""
        return self._sizes and self._op.Log(self._sizes)

    def merged(self, x: ir.Value, normed: ir.Value) -> ir.Value:
        """Each even frame may take in the next one. Those pairs do so that lose the least, by Ward's criterion."""
        op, count = self._op, self._op.Shape(x, start=1, end=2)
        zeros = op.ConstantOfShape(count, dtype=FLOAT)
        sizes = self._sizes or op.Add(zeros, 1.0)

        def pairs(of: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
            return op.Slice(of, [0], [-1], [axis], [2]), op.Slice(of, [1], [_END], [axis], [2])

        (first, second), (first_sizes, second_sizes) = pairs(normed, 1), pairs(sizes, 0)
        gaps = op.Sub(first, second)
        second_shares = op.Div(second_sizes, op.Add(first_sizes, second_sizes))
        distances = op.Reshape(op.ReduceSum(op.Mul(gaps, gaps), [2]), [-1])
        losses = op.Mul(distances, op.Mul(first_sizes, second_shares))
        number = op.Cast(op.Mul(op.Cast(count, to=FLOAT), self._merged_share), to=INT64)
        _, chosen = op.TopK(losses, op.Min(number, op.Div(count, 2)), largest=0, outputs=2)
        chosen.dtype = INT64

        def at_chosen(offset: int, values: ir.Value) -> ir.Value:
            return op.ScatterElements(zeros, op.Add(op.Mul(chosen, 2), offset), op.Gather(values, chosen))

        stays = op.Equal(at_chosen(1, second_sizes), 0.0, dtype=BOOL)
        kept = op.Reshape(op.NonZero(stays, dtype=INT64), [-1])
        self._sizes = op.Gather(op.Add(sizes, at_chosen(0, second_sizes)), kept)

        own, following = op.Gather(x, kept, axis=1), op.Gather(x, op.Min(op.Add(kept, 1), op.Sub(count, 1)), axis=1)
        shares = op.Unsqueeze(op.Gather(at_chosen(0, second_shares), kept), [1])
        return op.Add(own, op.Mul(op.Sub(following, own), shares))
