"""Any model, described from its traced graph. This covers CNNs, and transformers of no known family."""

import math
from collections import Counter
from dataclasses import replace
from typing import Literal

from timm.layers import BatchNormAct2d
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import SiteKind
from slimgate.core.structure.adapter import Adapter
from slimgate.core.structure.graph.axes import ACTIVATIONS, COPIES, ZERO_AT_ZERO
from slimgate.core.structure.graph.channels import Channels, per_channel_parameter
from slimgate.core.structure.graph.groups import Flow, Group
from slimgate.core.structure.graph.recorder import BATCH, Call, Graph, Node, Shape, trace
from slimgate.core.structure.layers import SignalConv, is_grouped, takes_channels_last, weighted_layers
from slimgate.core.structure.sites import Branch, Role, Site, Span, Structure

_TAPS = 4
_LOGITS = "the logits"


def describe_traced(model: nn.Module, shape: Shape) -> Structure:
    graph = trace(model, shape)
    channels = Channels(model, graph)
    joined = [x for node in graph.nodes if node.scope == ("",) for x in node.inputs if isinstance(model, Adapter)]
    for flow in (channels.flows[node] for node in (_logits(graph), *joined) if node in channels.flows):
        for group in flow.groups:
            group.pinned = _LOGITS
    branches, folds = find_branches(model, graph, channels), _find_folds(model, graph)
    taps = _choose_taps(model, graph, channels, branches, {conv for conv, _ in folds})

    groups = [group for group in channels.groups if group.size > 1 and group.pinned != _LOGITS]
    free = {group: group.name for group in groups if not group.pinned and group.layers("consumers")}
    sites = [_site(group, branches, graph) for group in free]
    sites += [Site(name, "block", 1, branch=branch) for name, branch in branches.items()]
    left_whole = {group.name: group.pinned for group in groups if group.pinned}
    if not sites and not left_whole:
        left_whole["all"] = "; ".join(list(dict.fromkeys(_unknown_layers(graph)))[:3]) or "it is a single layer"
    int8, any_layout, resizes = (
        _int8_mode(model, graph),
        not _views_feature_maps(graph),
        channels.reshapes.resizes(free),
    )
    found = Structure(tuple(sites), taps, int8, folds, left_whole, any_layout)
    return replace(found, is_traced=True, resizes=tuple(resizes), fuses=False)


def _logits(graph: Graph) -> Node | None:
    """Log-probabilities are logits too, and the layer that writes them stands before that step."""
    output = graph.calls[-1].output
    return output.args[0] if output and output.op == "log_softmax" and len(output.shape) == 2 else output


def find_heads(model: nn.Module, shape: tuple[int, ...]) -> list[str]:
    """The layers that write the logits."""
    graph = trace(model, shape)
    channels, logits = Channels(model, graph), _logits(graph)
    if getattr(model, "num_classes", None) == 0:
        raise InputError("The model has no classifier. Set its num_classes, or model.task=image-embedding.")
    if logits is None or len(logits.shape) != 2:
        raise InputError(
            "The model must return one tensor of logits, of the shape (batch, classes). "
            "For a detector or a segmenter, set model.task. With other outputs, give it a dataset of tensors, "
            "as docs/python.md shows."
        )
    if logits not in channels.flows:
        raise InputError(f"The logits must come from a linear layer or a convolution, not {channels.why_lost(logits)}.")
    step = logits
    while step.op not in ("Conv2d", "Linear"):
        # Other activations keep the order of several logits, but a lone one is read by its sign and size.
        if "sigmoid" in step.op or (logits.shape[1] == 1 and step.op in ACTIVATIONS):
            raise InputError(f"The model must return logits, but it ends in a {step.op}. Give it without that.")
        step = next(source for source in step.inputs if source in channels.flows)
    group, *others = channels.flows[logits].groups
    heads, layers = [member.layer for member in group.layers("producers")], weighted_layers(model)
    are_whole = all(name in layers and len(layers[name].weight) == logits.shape[1] for name in heads)
    if others or group.layers("norms") or not (heads and are_whole):
        raise InputError(
            f"The logits must come straight from a linear layer or a convolution, not through {[step.op, *heads][-1]}."
        )
    return heads


def _site(group: Group, branches: dict[str, Branch], graph: Graph) -> Site:
    layers = [member.layer for member in group.members if member.role != "taps"]
    block = next((name for name, branch in branches.items() if all(map(branch.holds, layers))), None)
    reader = group.layers("consumers")[0]
    unit = (reader if group.attention_macs else group.members[0]).length // group.size

    def spans(role: Role) -> tuple[Span, ...]:
        units = [(member, member.length // group.size) for member in group.layers(role)]
        return tuple(Span(member.layer, member.start, None if own == unit else own) for member, own in units)

    kind: SiteKind = "heads" if group.attention_macs else "stream" if group.summed else "channels"
    roles = spans("producers"), spans("consumers"), spans("norms"), spans("taps")
    site = Site(group.name, kind, group.size, unit, *roles, block=block)
    if not group.attention_macs:
        return site
    read = next(node for node in graph.nodes if node.name == reader.layer and node.op in ("Conv2d", "Linear"))
    positions = math.prod(read.shape[1:]) // read.shape[1 if read.op == "Conv2d" else -1]
    return replace(site, density=group.attention_macs / (2 * positions**2 * site.width))


def _find_folds(model: nn.Module, graph: Graph) -> tuple[tuple[str, str], ...]:
    folds = []
    for conv in graph.nodes:
        if conv.op == "Conv2d" and [user.op for user in conv.users] == ["batch_norm"]:
            name = conv.users[0].scope[-1]
            norm = model.get_submodule(name)
            plain = type(norm) in (nn.BatchNorm2d, nn.BatchNorm3d, BatchNormAct2d) and norm.track_running_stats
            if plain and not {conv.name, name} & graph.repeated:
                folds.append((conv.name, name))
    return tuple(folds)


def _choose_taps(
    model: nn.Module, graph: Graph, channels: Channels, branches: dict[str, Branch], folded: set[str]
) -> tuple[str, ...]:
    """At each of the last resolutions, the last of the outermost modules that end there: usually a stage."""
    best: dict[int, tuple[str, Flow]] = {}
    for call in graph.calls:
        name, node = call.module, call.output
        if node is None or (flow := channels.flows.get(node)) is None or name in graph.repeated | folded:
            continue
        positions = math.prod(node.shape[1:]) // node.shape[flow.axis]
        droppable = any(name.startswith(f"{block}.") for block in branches)
        outermost = positions not in best or name.count(".") <= best[positions][0].count(".")
        droppable |= any(group.attention_macs for group in flow.groups)
        if positions > 1 and outermost and not droppable and is_seen_right(model.get_submodule(name), node, flow.axis):
            best[positions] = name, flow
    chosen = [best[positions] for positions in sorted(best, reverse=True)[-_TAPS:]]
    for name, flow in chosen:
        flow.enrol("taps", name)
    return tuple(name for name, _ in chosen)


def _int8_mode(model: nn.Module, graph: Graph) -> Literal["static", "dynamic"]:
    """ONNX Runtime's dynamic quantization speeds up only matrix products."""
    macs: Counter[str] = Counter()
    for node in graph.nodes:
        if node.op in ("Conv2d", "Linear"):
            macs[node.op] += math.prod(node.shape) * model.get_parameter(f"{node.name}.weight")[0].numel()
    return "dynamic" if macs["Linear"] > macs["Conv2d"] else "static"


def _views_feature_maps(graph: Graph) -> bool:
    """`view` fails on a tensor whose memory is in another order than its axes."""
    viewed = (node.args[0].shape for node in graph.nodes if node.op in ("view", "view_as"))
    return any(sum(size > 1 for size in shape[1:]) > 1 for shape in viewed)


def _unknown_layers(graph: Graph) -> list[str]:
    return [f"{node.op} in {node.scope[-1]}" for node in graph.nodes if node.op.startswith(("conv", "linear"))]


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
        and stream.groups == written.groups
        and is_seen_right(model.get_submodule(call.module), call.input, stream.axis)
    )
    if not steerable:
        return Branch((call.module,), final)
    return Branch((call.module,), final, entry=call.module, last=last.name, scale=scale)


def is_seen_right(module: nn.Module, node: Node, axis: int) -> bool:
    """Whether a hook on `module` finds the channels of `node` where they are."""
    rank = len(node.shape)
    return axis == (
        1 if isinstance(module, SignalConv) or (rank >= 4 and not takes_channels_last(module)) else rank - 1
    )
