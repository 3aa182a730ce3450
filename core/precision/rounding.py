"""What rounding to a lower precision does to each layer: make up for it, and rank the layers by it."""

import copy
from collections.abc import Iterable

import torch
from torch import nn

from slimgate.core.config.recipe import Precision
from slimgate.core.data.batch import Inputs
from slimgate.core.measure.innovations import measure_inputs
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.feed import Feed
from slimgate.core.models.folding import folded_copy
from slimgate.core.runtimes.quantize import PrecisionPlan, weight_levels
from slimgate.core.structure.hooks import on_inputs, on_outputs
from slimgate.core.structure.layers import weighted_layers

_SENSITIVITY_BATCH = 4
_LARGEST_ERROR = 1e6  # Stands for an overflow.


@torch.no_grad()
def correct_biases(bundle: Bundle, plan: PrecisionPlan, calibration: Iterable[Inputs], feed: Feed) -> Bundle:
    """A copy whose biases cancel the mean error that int8 weights will add to each output."""
    model = bundle.working_copy(feed.device)
    folded = {conv for conv, _ in bundle.structure.folds}
    layers = {
        name: layer
        for name, layer in weighted_layers(model).items()
        if name not in plan.float_layers
        and (isinstance(layer, nn.Linear) or bundle.structure.int8 == "static")
        # A new bias would change the graph that was timed, unless a BatchNorm folds into one anyway.
        and (layer.bias is not None or name in folded)
    }
    for name, moments in measure_inputs(model, layers, calibration if layers else [], feed.mixed_precision).items():
        layer = layers[name]
        error = (layer.weight - round_weight(layer.weight, plan.levels)).reshape(*layer.weight.shape[:2], -1).sum(2)
        means = moments.mean().reshape(-1, error.shape[1], 1)  # One column for each group of channels.
        shift = (error.unflatten(0, (len(means), -1)) @ means).flatten()
        layer.bias = nn.Parameter(shift if layer.bias is None else layer.bias + shift)
    return bundle.with_model(model)


def rank_sensitivity(teacher: Bundle, precision: Precision, feed: Feed) -> list[str]:
    """Layers by how far the output moves when each alone is rounded, the worst first.

    Each layer's rounding error is added with a factor of zero, so one backward pass gives the effects of all.
    """
    model, generator = folded_copy(teacher, feed.device), torch.Generator(feed.device).manual_seed(feed.seed)
    rounded = copy.deepcopy(weighted_layers(model))
    for layer in rounded.values():
        layer.weight = nn.Parameter(layer.weight.half().float() if precision == "fp16" else round_weight(layer.weight))
    seen: dict[str, torch.Tensor] = {}
    factors: list[tuple[str, torch.Tensor]] = []

    def add_error(name: str, y: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            x = seen.pop(name)
            x = x.half().float() if precision == "fp16" else _round_activation(x)
            # Hooks see the channels of a feature map first, and a linear layer takes them last.
            moved = y.ndim == 4 and isinstance(rounded[name], nn.Linear)
            error = (rounded[name](x.movedim(1, -1)).movedim(-1, 1) if moved else rounded[name](x)) - y
        factors.append((name, y.new_zeros(len(y), *[1] * (y.ndim - 1), requires_grad=True)))
        return y + factors[-1][1] * error.nan_to_num(_LARGEST_ERROR, _LARGEST_ERROR, -_LARGEST_ERROR)

    damage = dict.fromkeys(rounded, 0.0)
    for inputs in feed.inputs("sensitivity", feed.effort.count("auto", usual=64, least=32), _SENSITIVITY_BATCH):
        with on_inputs(model, rounded, seen.__setitem__), on_outputs(model, rounded, add_error):
            logits = inputs.predicting(model(*inputs))
        direction = feed.task.direction(logits, 1.0, generator)
        effects = torch.autograd.grad(logits, [factor for _, factor in factors], direction, materialize_grads=True)
        for (name, _), effect in zip(factors, effects, strict=True):
            damage[name] += effect.square().sum().item()
        factors.clear()
    return sorted(damage, key=damage.__getitem__, reverse=True)


def round_weight(weight: torch.Tensor, levels: int | None = None) -> torch.Tensor:
    largest = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
    step = largest.clamp_min(1e-12) / (levels or weight_levels())
    return (weight / step).round() * step


def _round_activation(x: torch.Tensor) -> torch.Tensor:
    step = (x.max().clamp_min(0) - x.min().clamp_max(0)).clamp_min(1e-12) / 255
    return (x / step).round() * step
