"""Follow channels through the operations that part their axis or join it with others."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import accumulate, pairwise
from operator import mul

from slimgate.core.structure.graph.axes import indexed_by, is_picked_apart, spelled_sizes, worked_axes
from slimgate.core.structure.graph.groups import MOST_COPIES, Flow, Group
from slimgate.core.structure.graph.recorder import Node
from slimgate.core.structure.resizing import SHAPED, SPLITS, Resize, Size

RESHAPES = (SHAPED - {"expand"}) | {"flatten", "reshape_as", "squeeze", "unsqueeze", "view_as"}


class Reshapes:
    """Follows channels through reshapes, and notes the calls whose sizes must follow a cut."""

    def __init__(self, repeated: set[str]) -> None:
        self._repeated = repeated
        self._noted: dict[Node, tuple[int, dict[int, Flow | int]]] = {}

    def follow(self, node: Node, flow: Flow) -> Flow | None:
        if node.op in RESHAPES:
            return self._joined(node, flow) or self._parted(node, flow)
        if node.op == "expand":
            axis = flow.axis + len(node.shape) - len(node.args[0].shape)
            return self._shaped(node, flow.on(axis), range(0)) if node.shape[axis] == flow.length else None
        if node.op in SPLITS and worked_axes(node) == {flow.axis}:
            edges = accumulate((piece.shape[flow.axis] for piece in node.outputs), initial=0)
            pieces = [flow.between(*bounds) for bounds in pairwise(edges)]
            known: dict[int, Flow | int] = {number: piece for number, piece in enumerate(pieces) if piece}
            noted = all(pieces) and self._note(node, flow.axis, known)
            return pieces[node.outputs.index(node)] if noted else None
        if node.op == "narrow" and worked_axes(node) == {flow.axis}:
            start = node.argument(2, "start") % flow.length
            return self._sliced(node, flow, flow.axis, range(start, start + node.shape[flow.axis]), flow.axis)
        if node.op == "getitem" and (found := indexed_by(node, flow.axis)) and isinstance(found[2], slice):
            return self._sliced(node, flow, found[0], range(flow.length)[found[2]], found[1])
        return None

    def resizes(self, sites: Mapping[Group, str]) -> Iterator[Resize]:
        """Yields the calls whose sizes follow a cut, including those of an attention that stays whole."""

        def size(given: Flow | int) -> Size:
            if isinstance(given, int):
                return Size(given)
            return Size(given.length, tuple((sites[x], length // x.size) for x, length in given.parts if x in sites))

        for node, (axis, sizes) in self._noted.items():
            groups = [group for flow in sizes.values() if isinstance(flow, Flow) for group in flow.groups]
            attends, amounts = any(x.attention_macs for x in groups), tuple((at, size(x)) for at, x in sizes.items())
            if node.place and (attends or any(group in sites for group in groups)):
                yield Resize(node.scope[-1], node.place, axis, amounts, attends)

    def _joined(self, node: Node, flow: Flow) -> Flow | None:
        """The channels lie within one new axis, perhaps with others. The batch is never among those."""
        outer = math.prod(node.args[0].shape[: flow.axis])
        for axis, (before, after) in enumerate(pairwise(accumulate(node.shape, mul, initial=1))):
            if axis and outer % before == 0 and after % (outer * flow.length) == 0:
                copies = outer // before
                scaled = flow.scaled(after // (outer * flow.length)) if copies <= MOST_COPIES else None
                return scaled and self._shaped(node, Flow(axis, scaled.parts * copies), range(0))
        return None

    def _parted(self, node: Node, flow: Flow) -> Flow | None:
        """Of the new axes, the first that stays in one piece takes the units: in (3, heads, size), the heads."""
        outer, edges = math.prod(node.args[0].shape[: flow.axis]), list(accumulate(node.shape, mul, initial=1))
        inside = [x for x in range(len(node.shape)) if edges[x] % outer == 0 == outer * flow.length % edges[x + 1]]
        inside = [axis for axis in inside if node.shape[axis] > 1]
        if not inside or edges[inside[0]] != outer:
            return None
        if (axis := next((x for x in inside if not is_picked_apart(node, x)), None)) is None:
            return None
        folded = flow.folded(edges[axis] // outer)
        scaled = folded and folded.scaled(Fraction(node.shape[axis], folded.length))
        return scaled and self._shaped(node, scaled.on(axis), range(inside[0], inside[-1] + 1))

    def _shaped(self, node: Node, flow: Flow, beside: range) -> Flow | None:
        if node.op not in SHAPED:
            return flow
        if node.op != "unflatten":
            if len(spelled := spelled_sizes(node, "shape")) != len(node.shape):
                return None
            if spelled[flow.axis] == -1 and not beside:
                return flow
        sizes: dict[int, Flow | int] = {axis: node.shape[axis] for axis in beside}
        return flow if self._note(node, flow.axis, sizes | {flow.axis: flow}) else None

    def _sliced(self, node: Node, flow: Flow, place: int, taken: range, axis: int) -> Flow | None:
        if taken.step != 1 or not taken:
            return None
        before, through = flow.between(0, taken.start), flow.between(0, taken.stop)
        piece = flow.between(taken.start, taken.stop)
        return (
            piece.on(axis)
            if before and through and piece and self._note(node, place, {0: before, 1: through})
            else None
        )

    def _note(self, node: Node, axis: int, sizes: dict[int, Flow | int]) -> bool:
        """A module that runs twice may meet other channels each time."""
        if node.place is None or node.scope[-1] in self._repeated:
            return False
        self._noted[node.outputs[0]] = axis, sizes
        return True
