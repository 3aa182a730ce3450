"""Record what a model does to its tensors, by running it once. Any Python control flow may stand in between."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import timm.layers.grn
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torchvision.models import convnext

from slimgate.core.structure.adapter import leaves
from slimgate.core.structure.layers import SignalConv
from slimgate.core.structure.resizing import RESIZABLE, Place, Places, op_name
from slimgate.core.structure.sub_pixel import Interleave

BATCH = 3
_TOKENS = 12  # A traced text has so many.

# Layers that are recorded whole. A subclass may compute anything, so it is looked into instead.
_LEAVES: dict[type[nn.Module], str] = {
    nn.Conv2d: "Conv2d",
    SignalConv: "Conv2d",
    nn.Conv3d: "Conv2d",  # The same rules hold for any number of axes.
    Interleave: "Interleave",
    timm.layers.Conv2dSame: "Conv2d",
    nn.Linear: "Linear",
    timm.layers.Linear: "Linear",
    nn.LayerNorm: "LayerNorm",
    timm.layers.LayerNorm: "LayerNorm",
    timm.layers.LayerNorm2d: "LayerNorm",
    convnext.LayerNorm2d: "LayerNorm",
    timm.layers.grn.GlobalResponseNorm: "GlobalResponseNorm",
}
_QUERIES = frozenset({"dim", "get", "is_contiguous", "is_floating_point", "len", "ndimension", "size", "stride"})


class Slot(NamedTuple):
    """One input of a module, for one sample."""

    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, sample: torch.Tensor) -> "Slot":
        return cls(tuple(sample.shape), str(sample.dtype).removeprefix("torch."))

    def example(self, batch_size: int) -> torch.Tensor:
        """Values that nearly any model takes: floats between 0 and 1, and else ones."""
        ones = torch.ones(batch_size, *self.shape, dtype=getattr(torch, self.dtype))
        return ones.uniform_(generator=torch.Generator().manual_seed(0)) if ones.is_floating_point() else ones

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


Shape = tuple[Any, ...]  # The sizes of an image or a text, or a `Slot` for each input.


@dataclass(eq=False)
class Node:
    """A tensor, and the operation that made it. Tensors among the arguments appear as their nodes."""

    op: str
    shape: tuple[int, ...]
    name: str = ""  # This names the layer or the parameter.
    scope: tuple[str, ...] = ()  # The modules that were running, the outermost first.
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    users: list["Node"] = field(default_factory=list, repr=False)
    # These are all outputs of its operation, with itself among them.
    outputs: list["Node"] = field(default_factory=list, repr=False)
    place: Place | None = None  # Of an operation that may spell out sizes.

    @property
    def inputs(self) -> list["Node"]:
        return list(_find(Node, (self.args, self.kwargs)))

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


@dataclass(frozen=True)
class Call:
    """One run of a module. `input` is None unless it got a single tensor, and `output` unless it gave one."""

    module: str
    input: Node | None
    output: Node | None


@dataclass
class Graph:
    nodes: list[Node]
    calls: list[Call]  # They are in the order in which they end, so the model's own comes last.
    outputs: dict[tuple[Any, ...], Node]  # Each under the keys that lead to it.

    @functools.cached_property
    def repeated(self) -> set[str]:
        """The modules that ran more than once."""
        seen: set[str] = set()
        return {call.module for call in self.calls if call.module in seen or seen.add(call.module)}  # type: ignore[func-returns-value]


def as_slots(shape: Shape) -> tuple[Slot, ...]:
    if isinstance(shape[0], Slot):
        return shape
    # A text is its ids and its mask.
    return (Slot(shape, "float32"),) if len(shape) > 1 else (Slot((min(_TOKENS, shape[0]),), "int64"),) * 2


def trace(model: nn.Module, shape: Shape) -> Graph:
    recorder = _Recorder(model)
    inputs = [slot.example(BATCH) for slot in as_slots(shape)]
    for tensor in inputs:
        recorder.record("input", tensor)
    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            enter, leave = functools.partial(recorder.enter, name), functools.partial(recorder.leave, name)
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        with recorder:
            result = model(*inputs)
    outputs = {path: recorder.as_nodes(x) for path, x in leaves(result) if isinstance(x, torch.Tensor)}
    return Graph(recorder.nodes, recorder.calls, outputs)


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.calls: list[Call] = []
        self._names = {id(tensor): name for name, tensor in [*model.named_buffers(), *model.named_parameters()]}
        # The tensors are held, so that no id is used twice.
        self._latest: dict[int, tuple[torch.Tensor, Node]] = {}
        self._running: list[tuple[str, Node | None, Places]] = []
        self._leaf: str | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._leaf is not None:
            return function(*args, **kwargs or {})
        op = op_name(function)
        node_args, node_kwargs = self.as_nodes(args), self.as_nodes(kwargs or {})
        result = function(*args, **kwargs or {})
        outputs = list(_find(torch.Tensor, result))
        if outputs or op not in _QUERIES:
            # An operation that returns no tensor, such as an assignment, still touches its inputs.
            place, nodes = self._running[-1][2].of(op) if op in RESIZABLE and self._running else None, list[Node]()
            for output in outputs or [torch.empty(0)]:
                nodes.append(self.record(op, output, args=node_args, kwargs=node_kwargs, outputs=nodes, place=place))
        return result

    def enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._leaf is None:
            single = len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
            self._running.append((name, self.as_nodes(args[0]) if single else None, Places(module)))
            if single and type(module) in _LEAVES:
                self._leaf = name

    def leave(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        if self._leaf not in (None, name):
            return
        source = self._running[-1][1]
        if self._leaf is not None:
            self.record(_LEAVES[type(module)], output, name=name, args=(source,))
            self._leaf = None
        self._running.pop()
        self.calls.append(Call(name, source, self.as_nodes(output) if isinstance(output, torch.Tensor) else None))

    def record(self, op: str, tensor: torch.Tensor, **details: Any) -> Node:
        node = Node(op, tuple(tensor.shape), scope=tuple(name for name, *_ in self._running), **details)
        for source in node.inputs:
            source.users.append(node)
        self.nodes.append(node)
        self._latest[id(tensor)] = tensor, node
        return node

    def as_nodes(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) in self._latest:
                return self._latest[id(value)][1]
            kind = "parameter" if isinstance(value, nn.Parameter) else "constant"
            return self.record(kind, value, name=self._names.get(id(value), ""))
        if isinstance(value, list | tuple):
            return tuple(map(self.as_nodes, value))
        return {key: self.as_nodes(item) for key, item in value.items()} if isinstance(value, dict) else value


def _find(kind: type, value: Any) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find(kind, item)
