"""Make a model physically smaller, with one slicing rule for each type of layer."""

import copy
from collections import Counter
from typing import Any

import torch
from timm.layers import LayerScale
from timm.layers.grn import GlobalResponseNorm
from torch import nn

from slimgate.core.structure.compact import is_compact, shared_copy
from slimgate.core.structure.layers import Convolution, replace_module
from slimgate.core.structure.resizing import resize_calls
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
    pruned = shared_copy(model) if is_compact(model) else copy.deepcopy(model)
    for name, removed in (structure.removed(plan, "producers") | structure.removed(plan, "norms")).items():
        owner, attribute = _locate(pruned, name)
        producer = getattr(owner, attribute)
        if isinstance(producer, torch.Tensor):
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
    lost = Counter({site.name: site.size - len(site.kept(plan)) for site in structure.sites})
    resize_calls(pruned, structure.resizes, lost, any(lost[x.name] for x in structure.sites if x.kind == "stream"))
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
    elif isinstance(layer, Convolution):
        if layer.groups > 1:  # A group that goes takes its inputs with it.
            layer.groups = _groups_left(layer.groups, layer.out_channels, removed)
            layer.in_channels = layer.groups * layer.weight.shape[1]
        layer.out_channels -= len(removed)
    elif isinstance(layer, nn.GroupNorm):
        layer.num_groups = _groups_left(layer.num_groups, layer.num_channels, removed)
        layer.num_channels -= len(removed)
    elif isinstance(layer, nn.modules.batchnorm._NormBase):
        layer.num_features -= len(removed)
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters -= len(removed)
    elif isinstance(layer, nn.LayerNorm):
        layer.normalized_shape = (layer.normalized_shape[0] - len(removed),)
    elif not isinstance(layer, LayerScale | GlobalResponseNorm):
        raise TypeError(f"No rule slices the outputs of {layer}.")
    _remove(layer, ["weight", "bias", "running_mean", "running_var", "gamma"], 0, removed)


def _groups_left(groups: int, channels: int, removed: torch.Tensor) -> int:
    return len(without(torch.arange(channels) // (channels // groups), 0, removed).unique())


def _remove_inputs(layer: nn.Module, removed: torch.Tensor) -> None:
    if isinstance(layer, nn.Linear):
        layer.in_features -= len(removed)
    elif isinstance(layer, Convolution) and layer.groups == 1:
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
        stand_in = Zero(branch.paired) if name in branch.zeroed else nn.Identity()
        # The model's code may read notes that it has put on a block, as Ultralytics' does to find the block's inputs.
        notes = {key: x for key, x in vars(model.get_submodule(name)).items() if type(x) is int and key[0] != "_"}
        vars(stand_in).update(notes)
        replace_module(model, name, stand_in.eval())
