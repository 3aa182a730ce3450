"""Follow channels through a traced graph, and gather those that must be kept or removed together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from slimgate.core.structure.graph.axes import follow_axis
from slimgate.core.structure.graph.recorder import BATCH, Graph, Node
from slimgate.core.structure.layers import is_grouped, takes_channels_last, tied_layers
from slimgate.core.structure.sites import Role, Span

_ARITHMETIC = frozenset({"add", "div", "maximum", "minimum", "mul", "rsub", "sub"})
_CONCATENATIONS = frozenset({"cat", "concat", "concatenate"})


@dataclass(eq=False)
class Group:
    """Channels that are tied together, named after the first layer that writes them."""

    name: str
    width: int
    unit: int = 1
    summed: bool = False
    pinned: str | None = None  # Why they must all stay.
    members: list[tuple[Role, Span]] = field(default_factory=list)
    merged_into: "Group | None" = None

    @property
    def root(self) -> "Group":
        group = self
        while group.merged_into:
            group = group.merged_into
        return group

    def spans(self, role: Role) -> tuple[Span, ...]:
        return tuple(span for own_role, span in self.members if own_role == role)


@dataclass(frozen=True)
class Flow:
    """The channels of a tensor: their axis, and the groups that lie along it."""

    axis: int
    parts: tuple[Group, ...]

    @property
    def groups(self) -> Iterator[Group]:
        return (part.root for part in self.parts)

    def enrol(self, role: Role, layer: str) -> None:
        start = 0
        for group in self.groups:
            group.members.append((role, Span(layer, start)))
            start += group.width

    def pin(self, reason: str) -> None:
        for group in self.groups:
            group.pinned = group.pinned or reason


class Channels:
    """An operation that no rule below covers pins every channel that it touches."""

    def __init__(self, model: nn.Module, graph: Graph) -> None:
        self.flows: dict[Node, Flow] = {}
        self._model, self._graph, self._tied = model, graph, tied_layers(model)
        self._groups: list[Group] = []
        # For a tensor without a flow, why its channels are not known.
        self._lost: dict[Node, str] = {}
        for node in graph.nodes:
            if flow := self._follow(node):
                self.flows[node] = flow
            else:
                self._give_up(node)

    @property
    def groups(self) -> list[Group]:
        return [group for group in self._groups if group.merged_into is None]

    def why_lost(self, node: Node) -> str:
        return self._lost[node]

    def _follow(self, node: Node) -> Flow | None:
        if node.op in ("Conv2d", "Linear", "LayerNorm", "GlobalResponseNorm"):
            return self._follow_layer(node, self._model.get_submodule(node.name))
        if node.op in _ARITHMETIC:
            return self._follow_arithmetic(node)
        if node.op in _CONCATENATIONS:
            return self._follow_concatenation(node)
        flow = self.flows.get(node.args[0]) if node.args and isinstance(node.args[0], Node) else None
        if flow is None:
            return None
        if node.op == "batch_norm":
            return self._follow_batch_norm(node, flow)
        axis = follow_axis(node, flow.axis) if len(node.inputs) == 1 else None
        return None if axis is None else Flow(axis, flow.parts)

    def _give_up(self, node: Node) -> None:
        if node.op == "input":
            self._lost[node] = "tied to the input"
            return
        reason = f"{node.op} in {node.scope[-1] or 'forward'}" if node.scope else node.op
        flows = [self.flows[source] for source in node.inputs if source in self.flows]
        for flow in flows:
            flow.pin(reason)
        is_cause = flows or not node.inputs or node.op.startswith(("conv", "linear"))
        self._lost[node] = reason if is_cause else self._lost[node.inputs[0]]

    def _follow_layer(self, node: Node, layer: nn.Module) -> Flow | None:
        source = node.args[0]
        axis = len(node.shape) - 1 if takes_channels_last(layer) else 1
        flow = self.flows.get(source)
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

        if isinstance(layer, nn.Conv2d | nn.Linear) and not is_grouped(layer):
            if flow:
                flow.enrol("consumers", node.name)
            written = Flow(axis, (self._new_group(node.name, node.shape[axis], obstacle),))
            written.enrol("producers", node.name)
            return written
        if flow is None or len(getattr(layer, "normalized_shape", "1")) > 1:
            return None
        if isinstance(layer, nn.Conv2d):
            return self._follow_groups(node, layer, flow)
        flow.enrol("norms", node.name)
        return flow

    def _follow_groups(self, node: Node, layer: nn.Conv2d, flow: Flow) -> Flow | None:
        """Each group of a grouped convolution reads only its own channels, so it stays or goes as one."""
        unit = layer.in_channels // layer.groups
        if layer.in_channels != layer.out_channels or any(group.width % unit for group in flow.groups):
            flow.pin(f"the groups of {node.name} do not map onto its inputs one to one")
            return None
        for group in flow.groups:
            group.unit = math.lcm(group.unit, unit)
        flow.enrol("producers", node.name)
        return flow

    def _follow_batch_norm(self, node: Node, flow: Flow) -> Flow | None:
        name = node.scope[-1]
        own_tensors = all(tensor.name.rpartition(".")[0] == name for tensor in node.inputs[1:])
        layer = self._model.get_submodule(name)
        known = isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.track_running_stats
        if not (known and own_tensors and flow.axis == 1) or name in self._graph.repeated:
            return None
        flow.enrol("producers", name)
        return flow

    def _follow_arithmetic(self, node: Node) -> Flow | None:
        def axis_in_result(source: Node) -> int:
            return self.flows[source].axis + len(node.shape) - len(source.shape)

        # A map with one channel, as in spatial attention, is broadcast over the others.
        carriers = [x for x in node.inputs if x in self.flows and x.shape[self.flows[x].axis] > 1]
        if not carriers:
            return None
        axis = axis_in_result(carriers[0])
        flow = Flow(axis, self.flows[carriers[0]].parts)
        for other in node.inputs:
            place = axis - len(node.shape) + len(other.shape)
            if other in carriers:
                if axis_in_result(other) != axis or not self._tie(flow, self.flows[other]):
                    return None
            elif place >= 0 and other.shape[place] > 1:
                if name := per_channel_parameter(other):
                    flow.enrol("producers", name)
                else:
                    flow.pin(self._lost.get(other, f"{node.op} along another axis"))
        if node.op == "add" and len(carriers) > 1:
            for group in flow.groups:
                group.summed = True
        return flow

    def _follow_concatenation(self, node: Node) -> Flow | None:
        dim = node.argument(1, "dim", node.kwargs.get("axis", 0)) % len(node.shape)
        flows = [self.flows.get(source) for source in node.inputs]
        known = [flow for flow in flows if flow]
        if len({flow.axis for flow in known}) != 1:
            return None
        if known[0].axis != dim:
            return known[0] if all(flow and self._tie(known[0], flow) for flow in flows) else None
        parts: list[Group] = []
        for source, flow in zip(node.inputs, flows, strict=True):
            parts += flow.parts if flow else [Group("", source.shape[dim], pinned=self._lost[source])]
        return Flow(dim, tuple(parts))

    def _new_group(self, name: str, width: int, pinned: str | None) -> Group:
        self._groups.append(Group(name, width, pinned=pinned))
        return self._groups[-1]

    def _tie(self, first: Flow, second: Flow) -> bool:
        if [part.width for part in first.parts] != [part.width for part in second.parts]:
            return False
        for pair in zip(first.groups, second.groups, strict=True):
            if pair[0] is not pair[1]:
                kept, merged = sorted(pair, key=lambda g: self._groups.index(g) if g.name else math.inf)
                merged.merged_into = kept
                kept.members += merged.members
                kept.unit = math.lcm(kept.unit, merged.unit)
                kept.summed |= merged.summed
                kept.pinned = kept.pinned or merged.pinned
        return True


def per_channel_parameter(node: Node) -> str | None:
    """The name of the parameter that `node` is a view of, if it holds one value a channel and has no other use."""
    if sum(size > 1 for size in node.shape) != 1 or len(node.users) != 1:
        return None
    if node.op == "parameter":
        return node.name or None
    if len(node.inputs) != 1 or not isinstance(source := node.args[0], Node) or not source.shape:
        return None
    longest = source.shape.index(max(source.shape))
    is_view = node.op in ("getitem", "reshape", "to", "unsqueeze", "view") and follow_axis(node, longest) is not None
    return per_channel_parameter(source) if is_view else None
