"""What a rebuilt model's file holds besides its plain weights. `precision/rebuilt.py` fits these to real inputs."""

import math
from dataclasses import dataclass, field

import torch
from torch import nn

from slimgate.core.runtimes.grids import BLOCK, Format, Grid, nearest
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.layers import weighted_layers
from slimgate.core.structure.rebuilt.models import EncoderDecoder
from slimgate.core.structure.rebuilt.transformer import Attention

MARGIN, SHORTEST_WINDOW = 32, 64  # In the encoder's positions, of which a second has 50.
SILENT_KEYS = 64
_HEAD_SHARE = 3  # The rank of a coarse head is the decoder's width, divided by this.
_NARROWEST_ROUNDED = 32  # A layer with fewer inputs takes no time, and reads the raw samples.


@dataclass(frozen=True)
class Silence:
    """The keys and values that one attention finds in the silence after the speech, in a few clusters."""

    keys: torch.Tensor  # The shape is (head, cluster, channel).
    values: torch.Tensor
    clusters: torch.Tensor  # This has the cluster of each position of the window, as (head, position).


@dataclass(frozen=True)
class CoarseHead:
    """Logits at a low rank, by which the tokens are found that deserve exact ones."""

    reduce: torch.Tensor  # The shape is (rank, channel).
    expand: Grid  # The shape is (token, rank).
    bias: torch.Tensor


@dataclass(frozen=True)
class Parts:
    grids: dict[str, Grid] = field(default_factory=dict)  # Of the layers that are rounded.
    silences: dict[str, Silence] = field(default_factory=dict)  # The keys name the attentions.
    coarse_head: CoarseHead | None = None


def formats_of_rebuilt(model: nn.Module, plan: PrecisionPlan) -> dict[str, Format]:
    """Gives the formats of the layers that are rounded.

    Each has the precision of its graph, unless the plan spares it.
    """
    in_decoder = decoder_layers(model)
    formats = {}
    for name, layer in weighted_layers(model).items():
        precision = plan.name if name in in_decoder else plan.encoder or plan.name
        # The halves of a factored layer are numbered within it.
        names = {name, name.rpartition(".")[0]}
        if precision == "fp32" or names & {*plan.float_layers} or layer.weight.shape[1] < _NARROWEST_ROUNDED:
            continue
        # A shortlist reads single rows of the head, and unpacking those from 4 bits takes longer than all else.
        is_wide = names & {*plan.wide_layers} or (name == "head" and plan.shortcuts.shortlist)
        if precision == "w4" and not is_wide:
            formats[name] = Format(4)
        else:  # The head's blocks are exact enough to serve as the embedding too.
            formats[name] = Format(8, plan.levels if precision == "int8" and name != "head" else None)
    return formats


def decoder_layers(model: nn.Module) -> set[str]:
    """The encoder's graph holds all others, with the keys and values of the cross-attentions."""
    if not isinstance(model, EncoderDecoder):
        return set()
    crossing = (attention for attention in model.decoder.attentions() if attention.is_cross)
    once = {layer for x in crossing for part in (x.key, x.value) for layer in part.modules()}
    inside = {model.head, *model.decoder.modules()} - once
    return {name for name, layer in model.named_modules() if layer in inside}


def attentions_to_source(model: EncoderDecoder) -> dict[str, Attention]:
    reading = {*model.encoder.attentions(), *(x for x in model.decoder.attentions() if x.is_cross)}
    return {
        name: module for name, module in model.named_modules() if isinstance(module, Attention) and module in reading
    }


def coarse_rank(model: EncoderDecoder) -> int:
    width = model.head.in_features
    return min(width, BLOCK * math.ceil(width / _HEAD_SHARE / BLOCK))


def draft_parts(model: nn.Module, plan: PrecisionPlan) -> Parts:
    """Parts that take as long as the fitted ones, and need no data."""
    layers, silences, coarse_head = weighted_layers(model), {}, None
    grids = {name: nearest(layers[name].weight, form) for name, form in formats_of_rebuilt(model, plan).items()}
    if plan.shortcuts.window:
        assert isinstance(model, EncoderDecoder) and model.source_positions.table is not None
        clusters = torch.arange(model.source_positions.table.num_embeddings) % SILENT_KEYS
        for name, attention in attentions_to_source(model).items():
            blank = torch.zeros(attention.heads, SILENT_KEYS, attention.head_size)
            silences[name] = Silence(blank, blank, clusters.expand(attention.heads, -1))
    if plan.shortcuts.shortlist:
        assert isinstance(model, EncoderDecoder)
        weight, rank = model.head.weight.detach(), coarse_rank(model)
        expand = nearest(weight[:, :rank], Format(8, plan.levels))
        coarse_head = CoarseHead(torch.eye(rank, weight.shape[1]), expand, torch.zeros(len(weight)))
    return Parts(grids, silences, coarse_head)
