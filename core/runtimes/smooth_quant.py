"""Move the spread between a layer's input channels into its weights (SmoothQuant, Xiao et al. 2022).

A fixed range serves all channels of a token, and a few of a transformer's are far larger than the rest.
"""

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.models.bundle import Bundle
from slimgate.core.runtimes.quantize import PrecisionPlan, layers_to_round
from slimgate.core.structure.compact import shared_copy

_MOVED = 2 / 3  # With all of it, a channel that calibration rarely saw active is clipped.
_LEAST_PEAK = 1e-3  # This is a share of the largest channel's peak.


def layers_to_smooth(bundle: Bundle, plan: PrecisionPlan) -> dict[str, nn.Linear]:
    """Finds the layers that work on tokens in a fixed range."""
    if plan.name != "int8" or plan.packs or not plan.lacks_dynamic_int8:
        return {}
    # Training for int8 has learnt to bear the ranges as they are, and attention within a CNN measured worse for it.
    if plan.static or bundle.structure.int8 == "static":
        return {}
    return {name: layer for name, layer in layers_to_round(bundle, plan).items() if type(layer) is nn.Linear}


def channel_scales(peaks: torch.Tensor) -> torch.Tensor:
    return (peaks / peaks.max().clamp_min(1e-12)).clamp_min(_LEAST_PEAK) ** _MOVED


def with_smoothed_inputs(bundle: Bundle, scales: dict[str, torch.Tensor]) -> Bundle:
    """A model with the same answers, for export."""
    if not scales:
        return bundle
    model = shared_copy(bundle.model)
    for name, scale in scales.items():
        layer = model.get_submodule(name)
        layer.__class__ = _SmoothedLinear
        layer.register_buffer("input_factor", 1 / scale)
        layer.register_buffer("scaled_weight", layer.get_parameter("weight").detach() * scale)
    return Bundle(model, bundle.spec)


def drafted(bundle: Bundle, plan: PrecisionPlan) -> Bundle:
    """Adds made-up factors, so that a draft has the nodes that will ship. An exporter would drop a factor of one."""
    layers = layers_to_smooth(bundle, plan)
    return with_smoothed_inputs(bundle, {name: torch.linspace(0.5, 1, x.in_features) for name, x in layers.items()})


class _SmoothedLinear(nn.Linear):
    """`weight` stays as it is, for code that reads it without calling the layer."""

    input_factor: torch.Tensor
    scaled_weight: torch.Tensor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x * self.input_factor, self.scaled_weight, self.bias)
