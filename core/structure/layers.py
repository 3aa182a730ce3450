"""The layers that hold a model's work, where their activations keep the channels, and hooks on those."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from timm.layers import LayerNorm2d
from timm.layers.grn import GlobalResponseNorm
from torch import nn
from torchvision.models import convnext

# Hooks get the module's name and a tensor. A returned tensor replaces it.
Hook = Callable[[str, torch.Tensor], torch.Tensor | None]
Convolution = nn.Conv2d | nn.Conv3d
Weighted = Convolution | nn.Linear


class SignalConv(nn.Conv2d):
    """A 1-D convolution as a 2-D one of height 1, which is how hooks see it, so that all rules for images hold."""

    @classmethod
    def of(cls, layer: Any) -> "SignalConv":
        padding = layer.padding if isinstance(layer.padding, str) else (0, *layer.padding)
        geometry = (1, *layer.kernel_size), (1, *layer.stride), padding, (1, *layer.dilation)
        return _convolution(cls, layer, geometry, layer.weight[:, :, None])

    def restored(self) -> nn.Conv1d:
        padding = self.padding if isinstance(self.padding, str) else self.padding[1:]
        geometry = self.kernel_size[1:], self.stride[1:], padding, self.dilation[1:]
        return _convolution(nn.Conv1d, self, geometry, self.weight[:, :, 0])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x) if x.ndim == 4 else super().forward(x.unsqueeze(2)).squeeze(2)


def _convolution(kind: Any, like: Any, geometry: tuple[Any, ...], weight: torch.Tensor) -> Any:
    layer = kind(like.in_channels, like.out_channels, *geometry, like.groups, False, like.padding_mode, "meta")
    layer.weight, layer.bias = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format)), like.bias
    return layer.train(like.training)


def weighted_layers(model: nn.Module) -> dict[str, Weighted]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Weighted)}


def tied_layers(model: nn.Module) -> set[str]:
    """The layers whose weight belongs to another layer too."""
    weights = {name: layer.weight for name, layer in weighted_layers(model).items()}
    owners = Counter(map(id, weights.values()))
    return {name for name, weight in weights.items() if owners[id(weight)] > 1}


def replace_module(model: nn.Module, name: str, replacement: nn.Module) -> None:
    """Replaces a module under every name that it has."""
    old = model.get_submodule(name)
    for alias in [alias for alias, module in model.named_modules(remove_duplicate=False) if module is old]:
        model.set_submodule(alias, replacement)


def has_batchnorm(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules())


def is_grouped(layer: nn.Module) -> bool:
    return isinstance(layer, Convolution) and layer.groups > 1


def crashes_channels_last(layer: nn.Module) -> bool:
    """On a CPU, PyTorch 2.14 corrupts memory in the backward pass of a narrow, strided 1×1 convolution.

    The weights of a 3-D one cannot take that layout at all.
    """
    if not isinstance(layer, nn.Conv2d):
        return isinstance(layer, nn.Conv3d | nn.ConvTranspose3d)
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels < 16


def takes_channels_last(layer: nn.Module) -> bool:
    if isinstance(layer, GlobalResponseNorm):
        return layer.channel_dim == -1
    return isinstance(layer, nn.Linear | nn.LayerNorm) and not isinstance(layer, LayerNorm2d | convnext.LayerNorm2d)


def channel_axis(activation: torch.Tensor) -> int:
    """Hooks see feature maps and volumes with their channels first. Tokens and vectors have channels last."""
    return 1 if activation.ndim >= 4 else -1


def as_rows(activation: torch.Tensor) -> torch.Tensor:
    """An activation as (batch, position, channel)."""
    axis = channel_axis(activation)
    return activation.movedim(axis, -1).reshape(len(activation), -1, activation.shape[axis])


def channel_range(activation: torch.Tensor, channels: slice) -> torch.Tensor:
    return activation[:, channels] if activation.ndim >= 4 else activation[..., channels]


class Wrapper(nn.Module):
    """Gives a model of transformers the call that all others have: tensors in, one tensor out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class WideHeaded(nn.Module):
    """Its last layer's outputs for one batch would take gigabytes. So `states` gives what that layer reads."""

    head: nn.Linear


class Causal(Wrapper, WideHeaded):
    """A language model that is only a decoder."""


class Rebuilt(nn.Module):
    """A model in the layers of `structure/rebuilt`. Its files are written, and not exported."""


def wide_head(model: Any) -> nn.Linear | None:
    return model.head if isinstance(model, WideHeaded) else None


def is_language_model(model: nn.Module) -> bool:
    return isinstance(model, Causal)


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
    if isinstance(layer, SignalConv) and x.ndim == 3:
        changed = hook(name, x.unsqueeze(2))
        return None if changed is None else changed.squeeze(2)
    if x.ndim < 4 or not takes_channels_last(layer):
        return hook(name, x)
    changed = hook(name, x.movedim(-1, 1))
    return None if changed is None else changed.movedim(1, -1)
