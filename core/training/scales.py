"""Distil the steps of a language model's rounded weights, and its norms. The codes stay as they were rounded.

Rounding sees one layer at a time. Here each block's step follows the divergence of the whole model's output.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.base.progress import log
from slimgate.core.config.loops import LoopConfig
from slimgate.core.config.recipe import QuantizeConfig
from slimgate.core.data.batch import Batch
from slimgate.core.measure.evaluation import Judge
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.effort import affordable_share
from slimgate.core.models.feed import Feed
from slimgate.core.models.inference import folded_copy, predict
from slimgate.core.models.memory_needs import count_weights
from slimgate.core.runtimes.grids import Grid, in_blocks
from slimgate.core.structure.compact import shared_copy
from slimgate.core.structure.layers import replace_module
from slimgate.core.training.loop import Objective, train
from slimgate.core.training.losses import logit_losses

_STEP_RATE, _NORM_RATE = 8e-4, 3e-4  # The first is relative to each step, and the second to each norm's size.
_TOKENS_IN_A_BATCH = 512
_USUAL_STEPS, _FEWEST_STEPS = 64, 32  # Fewer would not pay for their memory.
_MOST_WEIGHTS = 1e9  # Training takes 8 bytes for each, which a card of 16 GB must hold.


def count_steps(model: Bundle, feed: Feed, config: QuantizeConfig) -> int:
    if config.steps != "auto":
        return config.steps
    if feed.data.clock:  # The fine-tune makes better use of a time budget.
        return 0
    if count_weights(model.model) > _MOST_WEIGHTS:
        return 0
    share = affordable_share(model, feed.device)
    steps = math.ceil(feed.effort.factor * feed.effort.plenty * share * _USUAL_STEPS)
    return steps if steps >= _FEWEST_STEPS else 0


def distil_scales(
    exact: Bundle, grids: dict[str, Grid], feed: Feed, config: QuantizeConfig
) -> tuple[Bundle, dict[str, Grid]]:
    """Gives the model with its new norms, and the new grids. On held-out data, they are never worse than before."""
    if not (steps := count_steps(exact, feed, config)) or all(grid.bits == 8 for grid in grids.values()):
        return exact, grids
    objective, judge = _ScaleDistillation(exact, grids, feed), Judge(exact, feed)
    before = judge(objective.module).kl
    batch_size = max(1, round(_TOKENS_IN_A_BATCH / feed.effort.length))
    train(objective, feed, LoopConfig(steps=steps, batch_size=batch_size, mixed_precision=_mixed_precision(feed)))
    after = judge(objective.module).kl
    if after >= before:
        log.info("Distilling the scales did not help on held-out data, so they stay as they were rounded.")
        return exact, grids
    log.info("Distilling the scales takes the KL of the rounding from %.3f to %.3f.", before, after)
    return objective.result()


def _mixed_precision(feed: Feed) -> Any:
    return "off" if feed.mixed_precision == "off" else "auto"


class _RoundedLinear(nn.Module):
    """Each step is trained as a factor on what it was, so that one learning rate suits them all."""

    def __init__(self, grid: Grid, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.out_features, self._inputs = grid.codes.shape
        levels = in_blocks(grid.codes.short() - grid.widened(grid.zeros), grid.block).to(torch.int8)
        self.levels, self.steps = nn.Buffer(levels), nn.Buffer(grid.steps[..., None])
        self.change = nn.Parameter(torch.zeros_like(self.steps), requires_grad=grid.bits < 8)
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)

    @property
    def weight(self) -> torch.Tensor:
        """Stands in for a linear layer's weight, of which only the device is read."""
        return self.levels

    def trained_steps(self) -> torch.Tensor:
        return self.steps * (1 + self.change)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        weight = self.levels.to(dtype) * self.trained_steps().to(dtype)
        return functional.linear(x, weight.flatten(1)[:, : self._inputs], self.bias)


class _ScaleDistillation(Objective):
    name = "scales"

    def __init__(self, exact: Bundle, grids: dict[str, Grid], feed: Feed) -> None:
        self._exact, self._grids, self._feed = exact, grids, feed
        self._guide, model = folded_copy(exact, feed.device), shared_copy(exact.model).requires_grad_(False)
        self._layers: dict[str, _RoundedLinear] = {}
        for name, grid in grids.items():
            if isinstance(layer := model.get_submodule(name), nn.Linear):
                self._layers[name] = _RoundedLinear(grid, layer.bias)
                replace_module(model, name, self._layers[name])
        self._norms = {name: x for name, x in model.named_parameters() if x.ndim == 1 and name.endswith(".weight")}
        for weight in self._norms.values():
            weight.data = weight.data.clone()  # The copy has shared it with the exact model.
            weight.requires_grad_(True)
        self.module = model.to(feed.device).eval()

    def parameter_groups(self) -> list[dict[str, Any]]:
        changes = [layer.change for layer in self._layers.values() if layer.change.requires_grad]
        groups = [{"params": changes, "lr": _STEP_RATE}]
        groups += [{"params": [x], "lr": _NORM_RATE * float(x.detach().abs().mean())} for x in self._norms.values()]
        return [group | {"weight_decay": 0.0} for group in groups]

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        with torch.no_grad():
            expected = predict(self._guide, batch.inputs)
        return logit_losses(self._feed.task, predict(self.module, batch.inputs), expected, 1.0, 0.0)

    @torch.no_grad()
    def result(self) -> tuple[Bundle, dict[str, Grid]]:
        model, grids = shared_copy(self._exact.model), dict(self._grids)
        for name, weight in self._norms.items():
            model.get_parameter(name).data = weight.cpu()
        for name, layer in self._layers.items():
            if layer.change.requires_grad:
                grids[name] = replace(grids[name], steps=layer.trained_steps()[..., 0].cpu())
        return Bundle(model, self._exact.spec), grids
