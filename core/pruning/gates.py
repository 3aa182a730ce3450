"""Hard-concrete gates: their keep probabilities, samples of them, and a model that runs under them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from timm.layers.grn import GlobalResponseNorm
from torch import nn

from slimgate.core.distributed import ranks
from slimgate.core.measure.innovations import Innovations
from slimgate.core.structure.layers import call_channels_first, channel_axis, on_inputs, on_outputs
from slimgate.core.structure.limits import Limits
from slimgate.core.structure.sites import Plan, Role, Span, Structure

# The log-odds that each unit of each site is kept. Sampler, cost model and export all read these.
GateLogits = dict[str, torch.Tensor]

_OPEN = 3.0  # The least logit of a unit that must stay.
_SHARPENING = 0.25
_SOFTNESS = 0.4
_STRETCH = 0.1
# Makes the chance of a gate above zero exactly the sigmoid of its logit.
_SHIFT = _SOFTNESS * math.log(_STRETCH / (1 + _STRETCH))
# The (sample, channel) gates of a layer's spans, in the order of its channels.
_SpanGates = dict[Span, torch.Tensor]


class TrainableGates(nn.Module):
    """Each site's logits shift and sharpen together.

    The gradient of a single gate is mostly noise, while that of a whole site is not. So importance
    decides which units a site keeps, and training decides how many.
    """

    def __init__(self, start: GateLogits, limits: Limits) -> None:
        super().__init__()
        self._names, self._sizes, self._limits = list(start), [len(values) for values in start.values()], limits
        self.start = nn.Buffer(torch.cat(list(start.values())))
        self.common_shift = nn.Parameter(torch.zeros(()))
        self.shift = nn.Parameter(torch.zeros(len(start)))
        self.sharpness = nn.Parameter(torch.zeros(len(start)))

    def forward(self) -> GateLogits:
        sites = zip(
            self._names, self.start.split(self._sizes), self.shift + self.common_shift, self.sharpness, strict=True
        )
        logits = {name: (start + shift) * (_SHARPENING * sharpness).exp() for name, start, shift, sharpness in sites}
        return project(logits, self._limits)

    def snapshot(self) -> GateLogits:
        return {name: values.detach().cpu() for name, values in self().items()}

    def order(self, site: str) -> list[int]:
        """The units of a site, the most important first."""
        return self.start.split(self._sizes)[self._names.index(site)].argsort(descending=True, stable=True).tolist()


def sample_gates(logits: torch.Tensor, samples: int) -> torch.Tensor:
    """One gate for each sample and unit, from 0 to 1 and often exactly at either end."""
    noise = ranks.uniform(samples, len(logits), device=logits.device).logit(1e-6)
    return (torch.sigmoid((logits + noise + _SHIFT) / _SOFTNESS) * (1 + 2 * _STRETCH) - _STRETCH).clamp(0, 1)


def expected_fractions(logits: GateLogits, limits: Limits) -> dict[str, torch.Tensor]:
    kept = {name: values.sigmoid().mean() for name, values in logits.items()}
    return {name: kept.get(name, torch.ones(())) for name in limits.sizes}


def project(logits: GateLogits, limits: Limits) -> GateLogits:
    """Hold open each site's floor, and all but the permitted number of blocks."""

    def hold_open(values: torch.Tensor, count: int) -> torch.Tensor:
        best = values.topk(count)
        # Lifted together, which keeps their order.
        lift = (_OPEN - best.values[-1:]).clamp_min(0)
        return values.index_put((best.indices,), best.values + lift)

    projected = {name: hold_open(values, limits.sizes[name][0]) for name, values in logits.items()}
    if limits.blocks:
        blocks = torch.cat([logits[name] for name in limits.blocks])
        held = hold_open(blocks, len(blocks) - limits.most_dropped)
        projected |= dict(zip(limits.blocks, held.split(1), strict=True))
    return projected


def hard_gates(structure: Structure, plan: Plan) -> dict[str, torch.Tensor]:
    return {
        site.name: torch.zeros(1, site.size).index_fill(1, torch.tensor(site.kept(plan), dtype=torch.long), 1)
        for site in structure.sites
    }


@contextmanager
def gated(
    model: nn.Module,
    structure: Structure,
    gates: Mapping[str, torch.Tensor],
    innovations: Mapping[Span, Innovations] | None = None,
) -> Iterator[None]:
    """Run the unpruned `model` with (sample, unit) gates. Sites without gates stay open.

    Hard gates give the sliced model or, with each consumer's `innovations`, the sliced model after a refit.
    """
    consumers, norms = _gates_by_layer(structure, "consumers", gates), _gates_by_layer(structure, "norms", gates)
    exits = {site.branch.exit: gates[site.name] for site in structure.sites if site.branch and site.name in gates}

    def gate_inputs(name: str, x: torch.Tensor) -> torch.Tensor:
        return _apply(x, consumers[name], innovations)

    def normalise_kept(name: str, x: torch.Tensor) -> torch.Tensor:
        ones = x.new_ones(len(x), x.shape[channel_axis(x)], dtype=torch.float32)
        return _normalise(model.get_submodule(name), x.float(), _spread(_apply(ones, norms[name]), x.float()))

    def replace_norm(name: str, norm: nn.Module, args: tuple[torch.Tensor], _: object) -> torch.Tensor | None:
        return call_channels_first(normalise_kept, name, norm, args[0])

    with ExitStack() as hooks:
        for name in norms:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(replace_norm, name)))
        hooks.enter_context(on_inputs(model, consumers, gate_inputs))
        hooks.enter_context(on_outputs(model, exits, lambda name, y: y * _spread(exits[name], y)))
        yield


def _gates_by_layer(structure: Structure, role: Role, gates: Mapping[str, torch.Tensor]) -> dict[str, _SpanGates]:
    layers = {
        layer: {span: gates[x.name].repeat_interleave(x.unit_in(span), 1) for x, span in pairs if x.name in gates}
        for layer, pairs in structure.by_layer(role).items()
    }
    return {layer: found for layer, found in layers.items() if found}


def _apply(x: torch.Tensor, gates: _SpanGates, innovations: Mapping[Span, Innovations] | None = None) -> torch.Tensor:
    axis = channel_axis(x)
    # Each span, with the channels before it, which may be none.
    edges = [edge for span, gate in gates.items() for edge in (span.start, span.start + gate.shape[1])]
    parts = list(x.split([end - start for start, end in pairwise([0, *edges, x.shape[axis]])], axis))
    for index, (span, gate) in zip(range(1, len(parts), 2), gates.items(), strict=True):
        part = parts[index]
        parts[index] = innovations[span].gate(part, _per_row(gate, x)) if innovations else part * _spread(gate, part)
    parts = [part for part in parts if part.shape[axis]]
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _per_row(gate: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Windowed attention puts all the windows of a sample on the batch axis."""
    return gate.repeat_interleave(len(x) // len(gate), 0)


def _spread(gate: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    shape = [len(x)] + [1] * (x.ndim - 1)
    shape[channel_axis(x)] = gate.shape[1]
    return _per_row(gate, x).reshape(shape).to(x)


def _normalise(norm: Any, x: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """These norms mix channels, so closed ones must stay out of their statistics."""
    axis = channel_axis(x)

    def total(values: torch.Tensor) -> torch.Tensor:
        if not isinstance(norm, nn.GroupNorm):
            return values.sum(axis, keepdim=True)
        by_group = values.reshape(len(x), norm.num_groups, -1).mean(2)
        return _spread(by_group.repeat_interleave(norm.num_channels // norm.num_groups, 1), x)

    shares = gates / total(gates).clamp_min(1e-6)

    def mean(values: torch.Tensor) -> torch.Tensor:
        return total(values * shares)

    def affine(values: torch.Tensor) -> torch.Tensor:
        if norm.weight is not None:
            values = values * _spread(norm.weight[None], x)
        return values if norm.bias is None else values + _spread(norm.bias[None], x)

    if isinstance(norm, GlobalResponseNorm):
        response = torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True)
        return x + affine(x * response / (mean(response) + norm.eps))
    centred = x - mean(x)
    return affine(centred * (mean(centred.square()) + norm.eps).rsqrt())
