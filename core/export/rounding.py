"""What rounding to a lower precision does to each layer: make up for it, and rank the layers by it."""

import copy
from collections.abc import Iterable

import torch
from torch import nn

from slimgate.core.data.feed import Feed
from slimgate.core.export.bundle import Bundle
from slimgate.core.export.quantize import PrecisionPlan, weight_levels
from slimgate.core.hooks import on_inputs
from slimgate.core.layers import replace_module, weighted_layers
from slimgate.core.models.folding import folded_copy
from slimgate.core.progress import track
from slimgate.core.pruning.innovations import measure_inputs
from slimgate.core.recipe import Precision
from slimgate.core.training.losses import kl_divergence

_SENSITIVITY_SAMPLES = 32


@torch.no_grad()
def correct_biases(
    bundle: Bundle, plan: PrecisionPlan, calibration: Iterable[torch.Tensor], device: torch.device
) -> Bundle:
    """A copy whose biases cancel the mean error that int8 weights will add to each output."""
    model = bundle.working_copy(device)
    folded = {conv for conv, _ in bundle.structure.folds}
    layers = {
        name: layer
        for name, layer in weighted_layers(model).items()
        if name not in plan.float_layers
        and (isinstance(layer, nn.Linear) or bundle.structure.int8 == "static")
        # A new bias would change the graph that was timed, unless a BatchNorm folds into one anyway.
        and (layer.bias is not None or name in folded)
    }
    for name, moments in measure_inputs(model, layers, calibration).items():
        layer = layers[name]
        error = (layer.weight - round_weight(layer.weight)).reshape(*layer.weight.shape[:2], -1).sum(2)
        means = moments.mean().reshape(-1, error.shape[1], 1)  # One column for each group of channels.
        shift = (error.unflatten(0, (len(means), -1)) @ means).flatten()
        layer.bias = nn.Parameter(shift if layer.bias is None else layer.bias + shift)
    return bundle.with_model(model)


@torch.no_grad()
def rank_sensitivity(teacher: Bundle, precision: Precision, feed: Feed) -> list[str]:
    """Layers by how far the output moves when each alone is rounded, the worst first."""
    model = folded_copy(teacher, feed.device)
    inputs = feed.batch("sensitivity", 0, _SENSITIVITY_SAMPLES).inputs
    expected = model(inputs)

    def round_input(_: str, x: torch.Tensor) -> torch.Tensor:
        return x.half().float() if precision == "fp16" else _round_activation(x)

    damage = {}
    for name, layer in track(weighted_layers(model).items(), "ranking layers"):
        rounded = copy.deepcopy(layer)
        rounded.weight.copy_(layer.weight.half() if precision == "fp16" else round_weight(layer.weight))
        replace_module(model, name, rounded)
        with on_inputs(model, [name], round_input):
            damage[name] = kl_divergence(model(inputs), expected).nan_to_num(torch.inf).item()
        replace_module(model, name, layer)
    return sorted(damage, key=damage.__getitem__, reverse=True)


def round_weight(weight: torch.Tensor) -> torch.Tensor:
    largest = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
    step = largest.clamp_min(1e-12) / weight_levels()
    return (weight / step).round() * step


def _round_activation(x: torch.Tensor) -> torch.Tensor:
    step = (x.max().clamp_min(0) - x.min().clamp_max(0)).clamp_min(1e-12) / 255
    return (x / step).round() * step
