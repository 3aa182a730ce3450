"""Watch or change a model's activations for the length of a `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from slimgate.core.structure.layers import takes_channels_last

# Hooks get the module's name and a tensor. A returned tensor replaces it.
Hook = Callable[[str, torch.Tensor], torch.Tensor | None]


@contextmanager
def on_inputs(model: nn.Module, names: Iterable[str], hook: Hook) -> Iterator[None]:
    def call(name: str, layer: nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...] | None:
        changed = call_channels_first(hook, name, layer, args[0])
        return None if changed is None else (changed, *args[1:])

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(call, name)))
        yield


@contextmanager
def on_outputs(model: nn.Module, names: Iterable[str], hook: Hook) -> Iterator[None]:
    def call(name: str, layer: nn.Module, _: object, output: Any) -> Any:
        if not isinstance(output, tuple):
            return call_channels_first(hook, name, layer, output)
        changed = call_channels_first(hook, name, layer, output[0])
        return None if changed is None else (changed, *output[1:])

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(call, name)))
        yield


def call_channels_first(hook: Hook, name: str, layer: nn.Module, x: torch.Tensor) -> torch.Tensor | None:
    if x.ndim != 4 or not takes_channels_last(layer):
        return hook(name, x)
    changed = hook(name, x.movedim(-1, 1))
    return None if changed is None else changed.movedim(1, -1)
