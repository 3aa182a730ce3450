"""The allow-list of operations that treat each channel alone, and where each leaves the channel axis."""

from typing import Any

from slimgate.core.structure.graph.recorder import Node

COPIES = frozenset({"clone", "contiguous", "dropout", "dropout1d", "dropout2d", "dropout3d", "float", "to"})
ZERO_AT_ZERO = frozenset(
    {"celu", "elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "mish", "neg", "relu", "relu6", "silu", "tanh"}
)
ACTIVATIONS = ZERO_AT_ZERO | {"abs", "exp", "hardsigmoid", "selu", "sigmoid", "softplus", "sqrt", "square"}
_FUNCTIONS = frozenset({"alpha_dropout", "clamp", "clamp_min", "cos", "erf", "log", "log1p", "rsqrt", "sin", "type"})
# Each with the rank of a batch that it works on.
_POOLS = {f"{way}{kind}_pool{n}d": n + 2 for way in ("", "adaptive_") for kind in ("avg", "max") for n in (1, 2, 3)}
_REDUCTIONS = frozenset({"amax", "amin", "max", "mean", "min", "std", "sum", "var"})
# These work along one axis or a few, which is this argument, with this default.
_ALONG: dict[str, tuple[int, str, int | None]] = {
    **dict.fromkeys(("cumsum", "log_softmax", "softmax"), (1, "dim", None)),
    **dict.fromkeys(("chunk", "split", "tensor_split"), (2, "dim", 0)),
    "flip": (1, "dims", None),
    "narrow": (1, "dim", None),
    "normalize": (2, "dim", 1),
    "roll": (2, "dims", None),
    "unbind": (1, "dim", 0),
}
_PICKS = _REDUCTIONS | {"getitem", *_ALONG}


def follow_axis(node: Node, axis: int) -> int | None:
    """The axis of `node` that holds the channels of its first argument, or None if it may mix or part them."""
    rank = len(node.args[0].shape)
    if node.op in COPIES | ACTIVATIONS | _FUNCTIONS:
        return axis
    if node.op in _POOLS or node.op == "interpolate":
        return axis if (rank, axis) == (_POOLS.get(node.op, rank), 1) else None
    if node.op == "pad":
        return None if any(node.argument(1, "pad")[2 * (rank - 1 - axis) :][:2]) else axis
    if node.op in _PICKS - {"getitem"}:
        if axis in (worked := worked_axes(node)):
            return None
        return axis if len(node.shape) == rank else axis - sum(dim < axis for dim in worked)
    if node.op == "permute":
        return [dim % rank for dim in spelled_sizes(node, "dims")].index(axis)
    if node.op == "transpose":
        first, second = (node.argument(1 + n, f"dim{n}") % rank for n in range(2))
        return {first: second, second: first}.get(axis, axis)
    if node.op == "getitem" and (found := indexed_by(node, axis)):
        whole = range(node.args[0].shape[axis])
        return found[1] if isinstance(found[2], slice) and whole[found[2]] == whole else None
    return None


def is_picked_apart(node: Node, axis: int) -> bool:
    """Whether, after it has only been moved, that axis is indexed, split or reduced."""
    for user in (user for user in node.users if user.args and user.args[0] is node):
        moved = follow_axis(user, axis)
        if moved is None and user.op in _PICKS:
            return True
        if moved is not None and user.op in COPIES | {"permute", "transpose"} and is_picked_apart(user, moved):
            return True
    return False


def spelled_sizes(node: Node, keyword: str) -> tuple[int, ...]:
    first = node.argument(1, keyword, node.kwargs.get("size", ()))
    return first if isinstance(first, tuple) else node.args[1:]


def worked_axes(node: Node) -> set[int]:
    """All of them if the operation names none."""
    rank, dims = len(node.args[0].shape), node.argument(*_ALONG.get(node.op, (1, "dim")))
    dims = node.args[1:] if node.op == "flip" and isinstance(dims, int) and len(node.args) > 1 else dims
    named = (dims,) if type(dims) is int else dims if isinstance(dims, tuple) else ()
    return {dim % rank for dim in named or range(rank)}


def indexed_by(node: Node, axis: int) -> tuple[int, int, Any] | None:
    """Reads a plain index.

    Gives the place in it of what picks from that axis, where the axis ends up, and that item.
    """
    index = list(node.args[1]) if isinstance(node.args[1], tuple) else [node.args[1]]
    if len(node.inputs) > 1 or not all(item is None or item is ... or isinstance(item, int | slice) for item in index):
        return None
    whole = len(node.args[0].shape) - sum(isinstance(item, int | slice) for item in index)
    gap, items = index.index(...) if ... in index else len(index), list(enumerate(index))
    items[gap : gap + 1] = [(gap, slice(None))] * whole
    at = [position for position, (_, item) in enumerate(items) if item is not None][axis]
    return items[at][0], sum(not isinstance(item, int) for _, item in items[:at]), items[at][1]
