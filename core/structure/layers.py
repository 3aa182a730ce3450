"""The layers that hold a model's work, and where their activations keep the channels."""

from collections import Counter

import torch
from timm.layers import LayerNorm2d
from timm.layers.grn import GlobalResponseNorm
from torch import nn
from torchvision.models import convnext


def weighted_layers(model: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}


def tied_layers(model: nn.Module) -> set[str]:
    """The layers whose weight belongs to another layer too."""
    weights = {name: layer.weight for name, layer in weighted_layers(model).items()}
    owners = Counter(map(id, weights.values()))
    return {name for name, weight in weights.items() if owners[id(weight)] > 1}


def replace_module(model: nn.Module, name: str, replacement: nn.Module) -> None:
    """Under every name that the module has."""
    old = model.get_submodule(name)
    for alias in [alias for alias, module in model.named_modules(remove_duplicate=False) if module is old]:
        model.set_submodule(alias, replacement)


def has_batchnorm(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules())


def is_grouped(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.groups > 1


def crashes_channels_last(layer: nn.Module) -> bool:
    """On a CPU, PyTorch 2.14 corrupts memory in the backward pass of a narrow, strided 1×1 convolution."""
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels < 16


def takes_channels_last(layer: nn.Module) -> bool:
    if isinstance(layer, GlobalResponseNorm):
        return layer.channel_dim == -1
    return isinstance(layer, nn.Linear | nn.LayerNorm) and not isinstance(layer, LayerNorm2d | convnext.LayerNorm2d)


def channel_axis(activation: torch.Tensor) -> int:
    """Hooks see feature maps as (batch, channel, row, column). Tokens and vectors have channels last."""
    return 1 if activation.ndim == 4 else -1


def as_rows(activation: torch.Tensor) -> torch.Tensor:
    """An activation as (batch, position, channel)."""
    axis = channel_axis(activation)
    return activation.movedim(axis, -1).reshape(len(activation), -1, activation.shape[axis])


def channel_range(activation: torch.Tensor, channels: slice) -> torch.Tensor:
    return activation[:, channels] if activation.ndim == 4 else activation[..., channels]
