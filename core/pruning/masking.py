"""Apply gates to a model, at the inputs of consumers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from slimgate.core.hooks import on_inputs, on_outputs
from slimgate.core.pruning.innovations import Innovations
from slimgate.core.pruning.sites import Plan, Site, Structure, channel_axis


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
    innovations: Mapping[str, Innovations] | None = None,
) -> Iterator[None]:
    """Run the unpruned `model` with (sample, unit) gates. Sites without gates stay open.

    Hard gates give the sliced model or, with each consumer's `innovations`, the sliced model after a refit.
    """
    with ExitStack() as hooks:
        for site in structure.sites:
            if site.name in gates:
                _attach(hooks, model, site, gates[site.name].repeat_interleave(site.unit, 1), innovations or {})
        yield


def _attach(
    hooks: ExitStack, model: nn.Module, site: Site, gate: torch.Tensor, innovations: Mapping[str, Innovations]
) -> None:
    def scale(name: str, x: torch.Tensor) -> torch.Tensor:
        if site.consumers and innovations:
            return innovations[name].gate(x, gate)
        return x * _spread(gate, x)

    hooks.enter_context(on_inputs(model, site.consumers, scale))
    if site.branch is not None:
        hooks.enter_context(on_outputs(model, [site.branch.exit], scale))
    for name in site.norms:
        hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(_normalise_kept, gate)))


def _spread(gate: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    shape = [len(gate)] + [1] * (x.ndim - 1)
    shape[channel_axis(x)] = gate.shape[1]
    return gate.reshape(shape).to(x)


def _normalise_kept(gate: torch.Tensor, norm: nn.LayerNorm, args: tuple[torch.Tensor], _: object) -> torch.Tensor:
    """A layer norm mixes channels, so closed ones must stay out of its statistics."""
    x = args[0].float()
    weights = _spread(gate / gate.sum(1, keepdim=True).clamp_min(1e-6), x)
    centred = x - (x * weights).sum(-1, keepdim=True)
    normalised = centred * ((centred.square() * weights).sum(-1, keepdim=True) + norm.eps).rsqrt()
    if norm.weight is not None:
        normalised = normalised * norm.weight
    return normalised if norm.bias is None else normalised + norm.bias
