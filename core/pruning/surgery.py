"""Make a model physically smaller, with one slicing rule for each type of layer."""

import copy
from typing import Any

import torch
from timm.layers import Attention, LayerScale
from torch import nn

from slimgate.core.pruning.sites import Branch, Plan, Site, Structure


class Zero(nn.Module):
    """Stands in for a dropped branch. Its output ignores the input, so exporters delete what led to it."""

    def forward(self, x: torch.Tensor, **_: Any) -> torch.Tensor:
        return torch.zeros((), dtype=x.dtype, device=x.device)


def apply_plan(model: nn.Module, structure: Structure, plan: Plan) -> nn.Module:
    """A copy of the unpruned `model` that holds only what `plan` keeps."""
    pruned = copy.deepcopy(model)
    for site in structure.sites:
        kept = site.kept(plan)
        if site.branch is None and len(kept) < site.size:
            _slice_site(pruned, site, kept)
    for site in structure.sites:
        if site.branch is not None and not site.kept(plan):
            _drop_branch(pruned, site.branch)
    return pruned


def output_channels(site: Site, kept: list[int], outputs: int) -> torch.Tensor:
    """The kept outputs of a producer, which may hold the site several times over, as a fused QKV does."""
    return torch.cat([site.channels(kept) + start for start in range(0, outputs, site.width)])


def _slice_site(model: nn.Module, site: Site, kept: list[int]) -> None:
    channels = site.channels(kept)
    for name in (*site.producers, *site.norms):
        parent_name, _, attribute = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        producer = getattr(parent, attribute)
        if isinstance(producer, nn.Parameter):
            _select(parent, [attribute], -1, channels)
        else:
            _slice_outputs(producer, site, kept)
        if site.kind == "heads" and isinstance(parent, Attention):
            parent.num_heads, parent.attn_dim = len(kept), len(channels)
    for name in site.consumers:
        _slice_inputs(model.get_submodule(name), channels)


def _slice_outputs(layer: nn.Module, site: Site, kept: list[int]) -> None:
    channels = site.channels(kept)
    if isinstance(layer, nn.Linear):
        channels = output_channels(site, kept, layer.out_features)
        layer.out_features = len(channels)
    elif isinstance(layer, nn.Conv2d) and layer.groups == 1:
        layer.out_channels = len(channels)
    elif isinstance(layer, nn.BatchNorm2d):
        layer.num_features = len(channels)
    elif isinstance(layer, nn.LayerNorm):
        layer.normalized_shape = (len(channels),)
    elif not isinstance(layer, LayerScale):
        raise TypeError(f"No rule slices the outputs of {layer}.")
    _select(layer, ["weight", "bias", "running_mean", "running_var", "gamma"], 0, channels)


def _slice_inputs(layer: nn.Module, channels: torch.Tensor) -> None:
    if isinstance(layer, nn.Linear):
        layer.in_features = len(channels)
    elif isinstance(layer, nn.Conv2d) and layer.groups == 1:
        layer.in_channels = len(channels)
    else:
        raise TypeError(f"No rule slices the inputs of {layer}.")
    _select(layer, ["weight"], 1, channels)


def _select(module: nn.Module, attributes: list[str], dim: int, index: torch.Tensor) -> None:
    for attribute in attributes:
        tensor = getattr(module, attribute, None)
        if tensor is not None:
            sliced = tensor.detach().index_select(dim, index.to(tensor.device))
            setattr(module, attribute, nn.Parameter(sliced) if isinstance(tensor, nn.Parameter) else sliced)


def _drop_branch(model: nn.Module, branch: Branch) -> None:
    for name in branch.bypassed:
        model.set_submodule(name, nn.Identity())
    for name in branch.zeroed:
        model.set_submodule(name, Zero())
