"""Follow channels through a traced graph, and gather those that must be kept or removed together."""

import math
from fractions import Fraction

import timm.layers
from torch import nn

from slimgate.core.structure.graph.axes import follow_axis, spelled_sizes
from slimgate.core.structure.graph.groups import Flow, Group, Part
from slimgate.core.structure.graph.recorder import BATCH, Graph, Node
from slimgate.core.structure.graph.reshapes import Reshapes
from slimgate.core.structure.layers import Convolution, Weighted, is_grouped, takes_channels_last, tied_layers
from slimgate.core.structure.plain_attention import PlainAttention

_ARITHMETIC = frozenset(
    {"add", "addcmul", "div", "expand_as", "masked_fill", "maximum", "minimum", "mul", "pow", "rsub", "sub", "where"}
)
_ATTENTION = "scaled_dot_product_attention"
_CONCATENATIONS = frozenset({"cat", "concat", "concatenate"})
# Known by the function that they call, since libraries subclass them to add an activation.
_BY_CHANNEL = {
    "batch_norm": (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    "group_norm": (nn.GroupNorm,),
    "instance_norm": (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    "prelu": (nn.PReLU,),
}
_PLAIN_GROUP_NORMS = nn.GroupNorm, timm.layers.GroupNorm, timm.layers.GroupNorm1
_FEW_GROUPS = 4  # Fewer are too coarse to go whole, so each loses the same channels.


class Channels:
    """An operation that no rule below covers pins every channel that it touches."""

    def __init__(self, model: nn.Module, graph: Graph) -> None:
        self.flows: dict[Node, Flow] = {}
        self.reshapes = Reshapes(graph.repeated)
        self._model, self._graph, self._tied = model, graph, tied_layers(model)
        self._written: list[Flow] = []
        # For a tensor without a flow, why its channels are not known.
        self._lost: dict[Node, str] = {}
        for node in _without_unread_weights(model, graph):
            if flow := self._follow(node):
                self.flows[node] = flow
            else:
                self._give_up(node)

    @property
    def groups(self) -> list[Group]:
        return sorted({group for flow in self._written for group in flow.groups}, key=lambda group: group.age)

    def why_lost(self, node: Node) -> str:
        return self._lost[node]

    def _follow(self, node: Node) -> Flow | None:
        if node.op in ("Conv2d", "Linear", "LayerNorm", "GlobalResponseNorm"):
            return self._follow_layer(node, self._model.get_submodule(node.name))
        if node.op in _ARITHMETIC:
            return self._follow_arithmetic(node)
        if node.op in ("matmul", _ATTENTION):
            return self._follow_product(node)
        if node.op == "einsum":
            return self._follow_einsum(node)
        if node.op in _CONCATENATIONS or node.op == "stack":
            return self._follow_concatenation(node)
        flow = self.flows.get(node.args[0]) if node.args and isinstance(node.args[0], Node) else None
        if flow is None or node.op == "type_as":
            return flow
        if node.op in ("Interleave", "pixel_shuffle"):  # Neighbouring channels become the pixels of one.
            return flow.scaled(Fraction(node.shape[1], flow.length)) if flow.axis == 1 else None
        if node.op in _BY_CHANNEL:
            return self._follow_by_channel(node, flow)
        if node.op in ("reshape_as", "view_as"):
            found, like = self.reshapes.follow(node, flow), self.flows.get(node.inputs[1])
            return found if found and like and found.axis == like.axis and found.tie(like) else None
        if len(node.inputs) > 1:
            return None
        axis = follow_axis(node, flow.axis)
        return self.reshapes.follow(node, flow) if axis is None else flow.on(axis)

    def _give_up(self, node: Node) -> None:
        if node.op == "input":
            self._lost[node] = "tied to the input"
            return
        flows = [self.flows[source] for source in node.inputs if source in self.flows]
        for flow in flows:
            flow.pin(_named(node))
        is_cause = flows or not node.inputs or node.op.startswith(("conv", "linear", "embedding"))
        self._lost[node] = _named(node) if is_cause else self._lost[node.inputs[0]]

    def _follow_layer(self, node: Node, layer: nn.Module) -> Flow | None:
        source = node.args[0]
        axis = len(node.shape) - 1 if takes_channels_last(layer) else 1
        flow = self.flows.get(source)
        normalised = len(getattr(layer, "normalized_shape", "1"))
        if flow and node.op == "LayerNorm" and flow.axis <= axis - normalised:  # Each head has the same norm.
            return flow
        obstacle = None
        if node.name in self._graph.repeated:
            obstacle = f"{node.name} runs more than once"
        elif node.name in self._tied:
            obstacle = f"{node.name} shares its weights"
        elif source.shape[0] != BATCH:
            obstacle = f"the first axis at {node.name} is not the batch"
        if flow and (obstacle or flow.axis != axis):
            flow.pin(obstacle or f"{node.name} works along another axis")
            flow = None

        if isinstance(layer, Weighted) and not is_grouped(layer):
            if flow:
                flow.enrol("consumers", node.name)
            return self._write(node, axis, obstacle)
        if isinstance(layer, Convolution):
            return None if obstacle else self._follow_groups(node, layer, flow)
        if flow is None or normalised > 1:
            return None
        flow.enrol("norms", node.name)
        return flow

    def _write(self, node: Node, axis: int, pinned: str | None) -> Flow:
        width = node.shape[axis]
        written = Flow(axis, (Part(Group(node.name, width, (len(self._written),), pinned=pinned), width),))
        written.enrol("producers", node.name)
        self._written.append(written)
        return written

    def _follow_groups(self, node: Node, layer: Convolution, flow: Flow | None) -> Flow | None:
        """Each group of a grouped convolution reads only its own channels, so it stays or goes as one."""
        if layer.groups < min(_FEW_GROUPS, layer.in_channels) and layer.in_channels != layer.out_channels:
            if flow:
                flow.pin(f"{node.name} has only {layer.groups} groups")
            (written := self._write(node, 1, None)).folded(layer.groups)
            return written
        by_group = flow and flow.scaled(Fraction(layer.groups, layer.in_channels))
        if by_group and (given := by_group.scaled(layer.out_channels // layer.groups)):
            given.enrol("producers", node.name)
            return given
        if flow:
            flow.pin(f"a group of {node.name} reads from two layers")
        return None

    def _follow_by_channel(self, node: Node, flow: Flow) -> Flow | None:
        if node.op == "prelu" and math.prod(node.inputs[1].shape) == 1:
            return flow
        name = node.scope[-1]
        layer = self._model.get_submodule(name)
        own_tensors = all(tensor.name.rpartition(".")[0] == name for tensor in node.inputs[1:])
        known = isinstance(layer, _BY_CHANNEL[node.op]) and (node.op != "batch_norm" or layer.track_running_stats)
        if not (known and own_tensors and flow.axis == 1) or name in self._graph.repeated:
            return None
        if isinstance(layer, nn.GroupNorm):
            if layer.num_groups < _FEW_GROUPS and type(layer) in _PLAIN_GROUP_NORMS and len(node.shape) in (2, 4):
                if not flow.folded(layer.num_groups):
                    return None
                flow.enrol("norms", name)
                return flow
            if not flow.scaled(Fraction(layer.num_groups, layer.num_channels)):
                return None
        flow.enrol("producers", name)
        return flow

    def _follow_arithmetic(self, node: Node) -> Flow | None:
        # A map with one channel, as in spatial attention, is broadcast over the others.
        carriers = {x: _aligned(self.flows[x], x, node) for x in node.inputs if x in self.flows}
        carriers = {x: flow for x, flow in carriers.items() if flow.length > 1}

        def rivals(flow: Flow) -> int:
            return sum(_size(x, flow.axis, node) > 1 for x, other in carriers.items() if other.axis != flow.axis)

        usual = sorted(carriers.values(), key=lambda flow: flow.axis not in (1, len(node.shape) - 1))
        if not usual or rivals(flow := min(usual, key=rivals)):
            return None
        for other in node.inputs:
            if other in carriers and carriers[other].axis != flow.axis:
                carriers[other].pin(f"{node.op} along another axis")
            elif other in carriers:
                if not flow.tie(carriers[other]):
                    return None
            elif _size(other, flow.axis, node) > 1:
                self._meet(flow, other, flow.axis - len(node.shape), node)
        if node.op == "add" and len(carriers) > 1:
            for group in flow.groups:
                group.summed = True
        return flow

    def _meet(self, flow: Flow, other: Node, axis: int, node: Node) -> None:
        """A tensor that has a value for each channel on this axis, which counts from the end, but has no flow."""
        if name := parameter_along(other, len(other.shape) + axis):
            flow.enrol("producers", name)
        else:
            flow.pin(self._lost.get(other, f"{node.op} along another axis"))

    def _follow_product(self, node: Node) -> Flow | None:
        """Heads lie on an axis over which the product is repeated."""
        carriers = {x: _aligned(self.flows[x], x, node) for x in node.inputs if x in self.flows}
        if len(axes := {flow.axis for flow in carriers.values()}) != 1 or (axis := min(axes)) >= len(node.shape) - 2:
            return None
        # Queries that share a key go together.
        flow, *others = (x.scaled(Fraction(node.shape[axis], x.length)) for x in carriers.values())
        if not (flow and all(other and flow.tie(other) for other in others)):
            return None
        for other in node.inputs:
            if other not in carriers and _size(other, axis, node) > 1:
                self._meet(flow, other, axis - len(node.shape), node)
        first, second = (source.shape for source in node.inputs[:2])
        summed = second[-2] * (1 + first[-1] / node.shape[-1]) if node.op == _ATTENTION else first[-1]
        return _attending(flow, math.prod(node.shape) * summed)

    def _follow_einsum(self, node: Node) -> Flow | None:
        written, _, result = str(node.args[0]).replace(" ", "").partition("->")
        operands = list(zip(node.inputs, written.split(","), strict=False))
        if "." in written or not all(x in self.flows for x, _ in operands):
            return None
        if len(letters := {axes[self.flows[x].axis] for x, axes in operands}) != 1 or min(letters) not in result:
            return None
        flow, *others = (self.flows[x].on(result.index(min(letters))) for x, _ in operands)
        sizes = {letter: size for x, axes in operands for letter, size in zip(axes, x.shape, strict=True)}
        return _attending(flow, math.prod(sizes.values()) * len(others)) if all(map(flow.tie, others)) else None

    def _follow_concatenation(self, node: Node) -> Flow | None:
        dim = node.argument(1, "dim", node.kwargs.get("axis", 0)) % len(node.shape)
        sources = [source for source in node.inputs if source.shape != (0,)]  # Loops start from an empty one.
        known = [self.flows[source] for source in sources if source in self.flows]
        if node.op != "stack" and any(flow.axis == dim for flow in known):
            parts: list[Part] = []
            for source in sources:
                flow, width = self.flows.get(source), source.shape[dim]
                if flow and flow.axis != dim:
                    flow.pin(_named(node))
                fixed = Part(Group("", width, pinned=self._lost.get(source, _named(node))), width)
                parts += flow.parts if flow and flow.axis == dim else [fixed]
            return Flow(dim, tuple(parts))
        if len({flow.axis for flow in known}) != 1 or not all(map(known[0].tie, known)):
            return None
        for source in (source for source in sources if source not in self.flows):
            self._meet(known[0], source, known[0].axis - len(source.shape), node)
        return known[0].on(known[0].axis + (node.op == "stack" and dim <= known[0].axis))


def _without_unread_weights(model: nn.Module, graph: Graph) -> list[Node]:
    """`nn.MultiheadAttention` also gives its weights unless it is told not to, and most callers drop them."""
    attentions = {name for name, layer in model.named_modules() if isinstance(layer, PlainAttention)}
    unread: set[Node] = set()
    for node in reversed(graph.nodes):
        is_weights = node.op in ("add", "matmul", "mean", "mul", "softmax") and node not in graph.outputs.values()
        if is_weights and node.scope and node.scope[-1] in attentions and unread.issuperset(node.users):
            unread.add(node)
    return [node for node in graph.nodes if node not in unread]


def _named(node: Node) -> str:
    return f"{node.op} in {node.scope[-1] or 'forward'}" if node.scope else node.op


def _aligned(flow: Flow, source: Node, result: Node) -> Flow:
    return flow.on(flow.axis + len(result.shape) - len(source.shape))


def _size(source: Node, axis: int, result: Node) -> int:
    """Gives the size of `source` on that axis of the result to which it is broadcast."""
    return ((1,) * len(result.shape) + source.shape)[axis - len(result.shape)]


def _attending(flow: Flow, macs: float) -> Flow:
    for group, length in flow.parts:
        group.attention_macs += round(macs / BATCH * length / flow.length)
    return flow


def per_channel_parameter(node: Node) -> str | None:
    """The name of the parameter that `node` is a view of, if it holds one value a channel and has no other use."""
    long = [axis for axis, size in enumerate(node.shape) if size > 1]
    return parameter_along(node, long[0]) if len(long) == 1 else None


def parameter_along(node: Node, axis: int) -> str | None:
    """The same for one that may have more axes, as a position embedding has, if this one is its last."""
    if len(node.users) != 1 or math.prod(node.shape[axis + 1 :]) > 1:
        return None
    if node.op == "parameter":
        return node.name or None
    if len(node.inputs) != 1 or not isinstance(source := node.args[0], Node) or math.prod(source.shape) < 2:
        return None
    last = max(dim for dim, size in enumerate(source.shape) if size > 1)
    if node.op in ("expand", "repeat", "reshape", "view"):
        # A number in the place of the channels is written into the model's code.
        is_view = spelled_sizes(node, "shape")[axis : axis + 1] == ((1,) if node.op == "repeat" else (-1,))
    else:
        is_view = node.op == "unsqueeze" or (node.op in ("getitem", "to") and follow_axis(node, last) == axis)
    return parameter_along(source, last) if is_view and source.shape[last] == node.shape[axis] else None
