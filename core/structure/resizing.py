"""A model's code spells out sizes, as in `view(n, 400)` or `split(64, 1)`. After a cut, these calls get new ones."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

SHAPED = frozenset({"expand", "reshape", "unflatten", "view"})
SPLITS = frozenset({"chunk", "split", "tensor_split"})
RESIZABLE = SHAPED | SPLITS | {"getitem", "narrow"}
_PLUMBING = ("torch._tensor", "torch.functional", "torch.nn.modules.module", "torch.overrides")

# An operation, the lines that lead to it from its module's `forward`, and how often they have led to it before.
Place = tuple[str, tuple[tuple[str, int], ...], int]


class Size(NamedTuple):
    full: int
    sites: tuple[tuple[str, int], ...] = ()  # Each with what one of its units takes up.

    def after(self, removed: Mapping[str, int]) -> int:
        return self.full - sum(each * removed[site] for site, each in self.sites)


@dataclass(frozen=True)
class Resize:
    module: str
    place: Place
    axis: int  # Of the channels: in a shape, in an index, or in the tensor that is split.
    sizes: tuple[tuple[int, Size], ...]  # Each has its place in the shape, among the pieces, or among the two bounds.
    in_attention: bool  # Whose code often takes its sizes from the stream.


class Places:
    """Tells the calls apart that one run of a module makes itself."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._seen = module, Counter[Any]()

    def of(self, op: str) -> Place | None:
        lines = []
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not nn.Module._call_impl.__code__:
            # Tracing and other modes put frames of their own in between.
            if frame.f_code.co_name != "__torch_function__" and not _is_plumbing(frame):
                lines.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        if not frame or frame.f_locals["self"] is not self._module:
            return None
        self._seen[op, tuple(lines)] += 1
        return op, tuple(lines), self._seen[op, tuple(lines)]


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _PLUMBING


def op_name(function: Callable[..., Any]) -> str:
    return function.__name__.strip("_")


def run_within(module: nn.Module, make_mode: Callable[[nn.Module, tuple[Any, ...]], TorchFunctionMode]) -> None:
    """Runs the module's calls inside a mode.

    Hooks do it, so that the module keeps its class and its copies do the same.
    """
    module.register_forward_pre_hook(partial(_enter, make_mode), prepend=True)
    module.register_forward_hook(_leave, prepend=True, always_call=True)


def _enter(make_mode: Callable[..., TorchFunctionMode], module: nn.Module, args: tuple[Any, ...]) -> None:
    make_mode(module, args).__enter__()


def _leave(*_: object) -> None:
    TorchFunctionMode().__exit__(None, None, None)


def resize_calls(
    model: nn.Module, resizes: Iterable[Resize], removed: Mapping[str, int], narrower_stream: bool
) -> None:
    """`removed` has the number of units that each site has lost."""
    by_module: dict[str, dict[Place, tuple[int, dict[int, int]]]] = {}
    for resize in resizes:
        sizes = {at: size.after(removed) for at, size in resize.sizes}
        if (narrower_stream and resize.in_attention) or any(sizes[at] < size.full for at, size in resize.sizes):
            by_module.setdefault(resize.module, {})[resize.place] = resize.axis, sizes
    for name, calls in by_module.items():
        run_within(model.get_submodule(name), partial(_Resizing, calls))


class _Resizing(TorchFunctionMode):
    def __init__(self, calls: dict[Place, tuple[int, dict[int, int]]], module: nn.Module, _: object) -> None:
        super().__init__()
        self._calls, self._places = calls, Places(module)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = op_name(function)
        if op not in RESIZABLE or (place := self._places.of(op)) not in self._calls:
            return function(*args, **kwargs or {})
        (axis, sizes), (x, *rest) = self._calls[place], args
        if op in SPLITS:
            return x.split(list(sizes.values()), axis)
        if op == "narrow":
            return x.narrow(axis, sizes[0], sizes[1] - sizes[0])
        if op == "getitem":
            index = list(rest[0]) if isinstance(rest[0], tuple) else rest
            index[axis] = slice(*sizes.values())
            return x[tuple(index)]
        if op == "unflatten":
            dim, given = rest[0] if rest else kwargs["dim"], rest[1] if len(rest) > 1 else kwargs["sizes"]
            return x.unflatten(dim, [sizes.get(dim % x.ndim + at, size) for at, size in enumerate(given)])
        first = rest[0] if rest else next(iter(kwargs.values()))
        shape = [sizes.get(at, size) for at, size in enumerate(first if isinstance(first, list | tuple) else rest)]
        # The channels may share their axis with the pixels, whose number a form changes.
        if op == "expand" or not any(isinstance(size, int) and size == -1 for size in shape):
            shape[axis] = -1
        return function(x, shape)


class KeptBatch(TorchFunctionMode):
    """A bare `squeeze()` would also take the axis of a batch of one."""

    def __init__(self, _: nn.Module, args: tuple[Any, ...]) -> None:
        super().__init__()
        self._samples = _plain(args[0].shape[0]) if args else 1

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op_name(function) != "squeeze" or len(args) > 1 or kwargs or isinstance(args[0], nn.Parameter):
            return function(*args, **kwargs or {})
        x: torch.Tensor = args[0]
        for dim, size in reversed(list(enumerate(map(_plain, x.shape)))):
            if size == 1 and (dim or self._samples > 1):
                x = x.squeeze(dim)
        return x


def _plain(size: Any) -> int:
    """Asking for the value of a dynamic size would fix it. torch.export takes it for more than 1 anyway."""
    return 2 if isinstance(size, torch.SymInt) else int(size)
