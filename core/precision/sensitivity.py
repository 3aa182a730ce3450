"""How far a model's output moves when one layer alone is rounded."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.config.recipe import Precision
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import folded_copy
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.rounding import round_by_token, round_weight
from slimgate.core.runtimes.grids import Format, in_parts
from slimgate.core.runtimes.quantize import weight_levels
from slimgate.core.structure.layers import (
    Rebuilt,
    Weighted,
    is_language_model,
    on_inputs,
    on_outputs,
    weighted_layers,
    wide_head,
)

_BATCH = 4
_LARGEST_ERROR = 1e6  # Stands for an overflow.
_Rounded = Callable[[torch.Tensor], torch.Tensor]


def rank_sensitivity(teacher: Bundle, precision: Precision, feed: Feed) -> list[str]:
    """The worst first."""
    damage = measure_sensitivity(teacher, precision, feed)
    return sorted(damage, key=damage.__getitem__, reverse=True)


def measure_sensitivity(
    teacher: Bundle, precision: Precision, feed: Feed, form: Format | None = None
) -> dict[str, float]:
    """Estimates the KL of rounding each layer to the nearest values.

    Packed weights are in the given `form`, or else in the precision's usual one.

    Each layer's rounding error is added with a factor of zero, so one backward pass gives the effects of all.
    """
    model, generator = folded_copy(teacher, feed.device), torch.Generator(feed.device).manual_seed(feed.seed)
    generates = wide_head(model) is not None
    is_packed = (is_language_model(model) or isinstance(model, Rebuilt)) and precision != "fp16"
    form = form or (Format(4) if precision == "w4" else Format(8, weight_levels()))
    rounded = {
        name: partial(_packed_product, layer, form) if is_packed else _rounded_layer(layer, precision)
        for name, layer in weighted_layers(model).items()
    }
    seen: dict[str, torch.Tensor] = {}
    factors: list[tuple[str, torch.Tensor]] = []

    def add_error(name: str, y: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            error = rounded[name](seen.pop(name)) - y
        factors.append((name, y.new_zeros(len(y), *[1] * (y.ndim - 1), requires_grad=True)))
        return y + factors[-1][1] * error.nan_to_num(_LARGEST_ERROR, _LARGEST_ERROR, -_LARGEST_ERROR)

    damage, rows = dict.fromkeys(rounded, 0.0), 0
    size = min(_BATCH, feed.effort.batch_size) if feed.device.type == "cuda" else _BATCH
    # Each token of a language model is a prediction, with a logit for the whole vocabulary.
    samples, size = (
        feed.effort.count("auto", usual=64, least=16 if generates else 32),
        min(size, 2 if generates else size),
    )
    for inputs in feed.inputs("sensitivity", samples, size):
        with on_inputs(model, rounded, seen.__setitem__), on_outputs(model, rounded, add_error):
            logits = inputs.predicting(model(*inputs))
        direction = feed.task.direction(logits, 1.0, generator)
        effects = torch.autograd.grad(logits, [factor for _, factor in factors], direction, materialize_grads=True)
        for (name, _), effect in zip(factors, effects, strict=True):
            damage[name] += effect.square().sum().item()
        rows += len(logits)
        factors.clear()
    return {name: total / (2 * rows) for name, total in damage.items()}


def _rounded_layer(layer: Weighted, precision: Precision) -> _Rounded:
    layer, in_half = copy.deepcopy(layer), precision == "fp16"
    layer.weight = nn.Parameter(layer.weight.half().float() if in_half else round_weight(layer.weight, weight_levels()))

    def run(x: torch.Tensor) -> torch.Tensor:
        x = x.half().float() if in_half else _round_activation(x)
        # Hooks see the channels of a feature map first, and a linear layer takes them last.
        return layer(x.movedim(1, -1)).movedim(-1, 1) if x.ndim >= 4 and isinstance(layer, nn.Linear) else layer(x)

    return run


def _packed_product(layer: Weighted, form: Format, x: torch.Tensor) -> torch.Tensor:
    """The weights are rounded anew for each call, since a large model's codes would take gigabytes."""
    x = round_by_token(x) if form.row_levels else x
    parts = [functional.linear(x, form.nearest(part.float()).weight()) for part in in_parts(layer.weight)]
    return torch.cat(parts, -1) + (0 if layer.bias is None else layer.bias)


def _round_activation(x: torch.Tensor) -> torch.Tensor:
    step = (x.max().clamp_min(0) - x.min().clamp_max(0)).clamp_min(1e-12) / 255
    return (x / step).round() * step
