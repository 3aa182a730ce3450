"""Find the modules of a traced graph that compute `x + branch(x)`, and so are the identity without the branch."""

from torch import nn

from slimgate.core.structure.graph.axes import COPIES, ZERO_AT_ZERO
from slimgate.core.structure.graph.channels import Channels, per_channel_parameter
from slimgate.core.structure.graph.recorder import BATCH, Call, Graph, Node
from slimgate.core.structure.layers import is_grouped, takes_channels_last
from slimgate.core.structure.sites import Branch


def find_branches(model: nn.Module, graph: Graph, channels: Channels) -> dict[str, Branch]:
    found: dict[str, Branch] = {}
    # Inner modules end first, so of nested candidates the innermost is taken.
    for call in graph.calls[:-1]:
        if call.module in graph.repeated or any(name.startswith(f"{call.module}.") for name in found):
            continue
        if (addend := _addend(call)) and (branch := _branch(model, graph, channels, call, addend)):
            found[call.module] = branch
    return found


def _addend(call: Call) -> Node | None:
    if call.input is None or call.output is None or call.input.shape != call.output.shape:
        return None
    result, x = _original(call.output), _original(call.input)
    if result.op == "relu" and _is_not_negative(x):
        result = _original(result.args[0])
    if result.op != "add" or result.kwargs or call.module not in result.scope:
        return None
    others = [source for source in result.inputs if _original(source) is not x]
    return others[0] if len(result.inputs) == 2 and len(others) == 1 else None


def _original(node: Node) -> Node:
    return _original(node.args[0]) if node.op in COPIES else node


def _is_not_negative(node: Node) -> bool:
    return _is_not_negative(_original(node.args[0])) if node.op == "max_pool2d" else node.op == "relu"


def _branch(model: nn.Module, graph: Graph, channels: Channels, call: Call, node: Node) -> Branch | None:
    """Walks back from the sum, through operations that keep a zero, to the layer that ends the branch."""
    scale, affine = None, True
    while node.op not in ("batch_norm", "Conv2d", "Linear"):
        if node.op == "mul" and (same := [source for source in node.inputs if source.shape == node.shape]):
            factors = [per_channel_parameter(source) for source in node.inputs if source is not same[0]]
            affine &= scale is None and any(factors)
            node, scale = same[0], factors[0] if factors else None
        elif node.op in ZERO_AT_ZERO or node.op in COPIES or node.op == "permute":
            affine &= node.op not in ZERO_AT_ZERO
            node = node.args[0]
        else:
            return None
    final = node.scope[-1]
    if not final.startswith(f"{call.module}.") or final in graph.repeated or node.shape[0] != BATCH:
        return None

    last = node.args[0] if node.op == "batch_norm" else node
    assert call.input is not None
    stream, written = channels.flows.get(call.input), channels.flows.get(last)
    steerable = (
        affine
        and last.op in ("Conv2d", "Linear")
        and not is_grouped(model.get_submodule(last.name))
        and stream is not None
        and written is not None
        and list(stream.groups) == list(written.groups)
        and is_seen_right(model.get_submodule(call.module), call.input, stream.axis)
    )
    if not steerable:
        return Branch((call.module,), final)
    return Branch((call.module,), final, entry=call.module, last=last.name, scale=scale)


def is_seen_right(module: nn.Module, node: Node, axis: int) -> bool:
    """Whether a hook on `module` finds the channels of `node` where they are."""
    rank = len(node.shape)
    return axis == (1 if rank == 4 and not takes_channels_last(module) else rank - 1)
