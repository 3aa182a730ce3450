"""Make a model physically smaller, with one slicing rule for each type of layer."""

import copy
from typing import Any

import torch
from timm.layers import LayerScale
from timm.layers.grn import GlobalResponseNorm
from torch import nn

from slimgate.core.structure.layers import replace_module
from slimgate.core.structure.sites import Branch, Plan, Structure, without


class Zero(nn.Module):
    """Stands in for a dropped branch. Its output ignores the input, so exporters delete what led to it."""

    def __init__(self, paired: bool) -> None:
        super().__init__()
        self.paired = paired

    def forward(self, *_: Any, **__: Any) -> torch.Tensor | tuple[torch.Tensor, None]:
        zero = torch.zeros(())  # A scalar adds to a tensor of any type, on any device.
        return (zero, None) if self.paired else zero


def apply_plan(model: nn.Module, structure: Structure, plan: Plan) -> nn.Module:
    """A copy of the unpruned `model` that holds only what `plan` keeps."""
    pruned = copy.deepcopy(model)
    for name, removed in (structure.removed(plan, "producers") | structure.removed(plan, "norms")).items():
        owner, attribute = _locate(pruned, name)
        producer = getattr(owner, attribute)
        if isinstance(producer, nn.Parameter):
            channel_dim = max(dim for dim, size in enumerate(producer.shape) if size > 1)
            _remove(owner, [attribute], channel_dim, removed)
        else:
            _remove_outputs(producer, removed)
    for name, removed in structure.removed(plan, "consumers").items():
        _remove_inputs(pruned.get_submodule(name), removed)
    for site in structure.sites:
        for name in site.counts:
            owner, attribute = _locate(pruned, name)
            setattr(owner, attribute, getattr(owner, attribute) * len(site.kept(plan)) // site.size)
    for site in structure.sites:
        if site.branch is not None and not site.kept(plan):
            _drop_branch(pruned, site.branch)
    return pruned


def _locate(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    owner, _, attribute = name.rpartition(".")
    return model.get_submodule(owner), attribute


def _remove_outputs(layer: nn.Module, removed: torch.Tensor) -> None:
    if isinstance(layer, nn.Embedding):
        layer.embedding_dim -= len(removed)
        _remove(layer, ["weight"], 1, removed)
        return
    if isinstance(layer, nn.Linear):
        layer.out_features -= len(removed)
    elif isinstance(layer, nn.Conv2d):
        layer.out_channels -= len(removed)
        if layer.groups > 1:  # Whole groups go, and take their inputs with them.
            layer.in_channels = layer.out_channels
            layer.groups = layer.out_channels // layer.weight.shape[1]
    elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
        layer.num_features -= len(removed)
    elif isinstance(layer, nn.LayerNorm):
        layer.normalized_shape = (layer.normalized_shape[0] - len(removed),)
    elif not isinstance(layer, LayerScale | GlobalResponseNorm):
        raise TypeError(f"No rule slices the outputs of {layer}.")
    _remove(layer, ["weight", "bias", "running_mean", "running_var", "gamma"], 0, removed)


def _remove_inputs(layer: nn.Module, removed: torch.Tensor) -> None:
    if isinstance(layer, nn.Linear):
        layer.in_features -= len(removed)
    elif isinstance(layer, nn.Conv2d) and layer.groups == 1:
        layer.in_channels -= len(removed)
    else:
        raise TypeError(f"No rule slices the inputs of {layer}.")
    _remove(layer, ["weight"], 1, removed)


def _remove(module: nn.Module, attributes: list[str], dim: int, removed: torch.Tensor) -> None:
    for attribute in attributes:
        tensor = getattr(module, attribute, None)
        if tensor is not None:
            sliced = without(tensor.detach(), dim, removed)
            setattr(module, attribute, nn.Parameter(sliced) if isinstance(tensor, nn.Parameter) else sliced)


def _drop_branch(model: nn.Module, branch: Branch) -> None:
    for name in branch.modules:
        replace_module(model, name, (Zero(branch.paired) if name in branch.zeroed else nn.Identity()).eval())
