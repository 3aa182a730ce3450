"""The allow-list of operations that treat each channel alone, and where each leaves the channel axis."""

import math

from slimgate.core.structure.graph.recorder import Node

COPIES = frozenset({"clone", "contiguous", "dropout", "dropout1d", "dropout2d", "float", "to"})
ZERO_AT_ZERO = frozenset(
    {"celu", "elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "mish", "neg", "relu", "relu6", "silu", "tanh"}
)
ACTIVATIONS = ZERO_AT_ZERO | {"abs", "exp", "hardsigmoid", "selu", "sigmoid", "softplus", "sqrt", "square"}
_SPATIAL = frozenset({"adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d", "interpolate", "max_pool2d"})
_TEMPORAL = frozenset({"adaptive_avg_pool1d", "adaptive_max_pool1d", "avg_pool1d", "max_pool1d"})
_REDUCTIONS = frozenset({"amax", "mean", "sum"})
_RESHAPES = frozenset({"flatten", "reshape", "squeeze", "unsqueeze", "view"})


def follow_axis(node: Node, axis: int) -> int | None:
    """The axis of `node` that holds the channels of its first argument, or None if it may mix or fix them."""
    rank = len(node.args[0].shape)
    if node.op in COPIES | ACTIVATIONS:
        return axis
    if node.op in _SPATIAL:
        return axis if (rank, axis) == (4, 1) else None
    if node.op in _TEMPORAL:
        return axis if (rank, axis) == (3, 1) else None
    if node.op == "pad":
        return None if any(node.argument(1, "pad")[2 * (rank - 1 - axis) :][:2]) else axis
    if node.op in _REDUCTIONS:
        return _after_reduction(node, rank, axis)
    if node.op == "permute":
        return [dim % rank for dim in _sizes(node, "dims")].index(axis)
    if node.op == "transpose":
        first, second = (node.argument(1 + n, f"dim{n}") % rank for n in range(2))
        return {first: second, second: first}.get(axis, axis)
    if node.op in _RESHAPES:
        return _after_reshape(node, axis)
    return _after_indexing(node, rank, axis) if node.op == "getitem" else None


def _sizes(node: Node, keyword: str) -> tuple[int, ...]:
    first = node.argument(1, keyword, ())
    return first if isinstance(first, tuple) else node.args[1:]


def _after_reduction(node: Node, rank: int, axis: int) -> int | None:
    dims = node.argument(1, "dim")
    reduced = {dim % rank for dim in ((dims,) if isinstance(dims, int) else dims or range(rank))}
    if axis in reduced:
        return None
    return axis if len(node.shape) == rank else axis - sum(dim < axis for dim in reduced)


def _after_reshape(node: Node, axis: int) -> int | None:
    before, after = node.args[0].shape, node.shape
    for moved, size in enumerate(after):
        if size == before[axis] and math.prod(after[:moved]) == math.prod(before[:axis]):
            # A number in the place of the channels may be written into the model's code.
            fixed = node.op in ("reshape", "view") and _sizes(node, "shape")[moved : moved + 1] != (-1,)
            return None if fixed else moved
    return None


def _after_indexing(node: Node, rank: int, axis: int) -> int | None:
    index = list(node.args[1]) if isinstance(node.args[1], tuple) else [node.args[1]]
    if not all(item is None or item is ... or isinstance(item, int | slice) for item in index):
        return None
    whole = [slice(None)] * (rank - sum(isinstance(item, int | slice) for item in index))
    gap = index.index(...) if ... in index else len(index)
    index[gap : gap + 1] = whole
    place = [position for position, item in enumerate(index) if item is not None][axis]
    return sum(not isinstance(item, int) for item in index[:place]) if index[place] == slice(None) else None
