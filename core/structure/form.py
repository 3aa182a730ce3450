"""What a student trades besides units: the size of its image, its tokens, and the rank of its layers."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from timm.layers import resample_abs_pos_embed
from torch import nn
from torch.nn import functional

from slimgate.core.base.record import Record
from slimgate.core.structure.dense.models import DenseModel
from slimgate.core.structure.factors import Basis, factor
from slimgate.core.structure.layers import replace_module
from slimgate.core.structure.scaling import Rescaling
from slimgate.core.structure.sites import Branch, Patches, Site, Span, Structure
from slimgate.core.structure.tokens import MergingBlock


class Form(Record):
    """The default is the teacher's own form."""

    crop: PositiveInt | None = None  # So many pixels are taken from the centre of the input.
    image_size: PositiveInt | None = None  # The image is then resized to so many.
    tokens: dict[str, NonNegativeInt] = {}  # The patch tokens that leave each block, from the first that merges.
    ranks: dict[str, PositiveInt] = {}  # These are the factored layers' ranks, before the plan cuts their sites.
    # These are for a detector's decoder.
    decoder_layers: PositiveInt | None = Field(default=None, exclude_if=lambda layers: layers is None)
    queries: PositiveInt | None = Field(default=None, exclude_if=lambda queries: queries is None)

    def __bool__(self) -> bool:
        return bool(self.image_size or self.tokens or self.ranks or self.decoder_layers or self.queries)

    def __str__(self) -> str:
        layers = "layers" if len(self.ranks) > 1 else "layer"
        parts = {
            f"{self.image_size} px": self.image_size,
            f"a decoder of depth {self.decoder_layers}": self.decoder_layers,
            f"{self.queries} queries": self.queries,
            "merged tokens": self.tokens,
            f"{len(self.ranks)} factored {layers}": self.ranks,
        }
        return ", ".join(name for name, present in parts.items() if present) or "the teacher's form"

    @property
    def view(self) -> "Form":
        """Its resolution and its decoder, which change none of the teacher's layers."""
        return Form(
            crop=self.crop, image_size=self.image_size, decoder_layers=self.decoder_layers, queries=self.queries
        )


class FileShortcuts(Record):
    """The work that the files of a model that writes text leave out. None of it changes a weight."""

    window: bool = False  # Whether Whisper's encoder reads only the speech, beside a summary of the silence after it.
    kept_frames: float = Field(default=1.0, gt=0, le=1)  # The share that is left after an encoder's last merge.
    shortlist: NonNegativeInt = 0  # Unless it is 0, only so many tokens get exact logits.

    def __bool__(self) -> bool:
        return bool(self.names)

    @property
    def names(self) -> list[str]:
        parts = {
            "short window": self.window,
            f"{self.kept_frames:.0%} of the frames": self.kept_frames < 1,
            f"shortlist of {self.shortlist}": self.shortlist,
        }
        return [name for name, present in parts.items() if present]


def rank_site(layer: str) -> str:
    return f"{layer}.rank"


def apply_form(model: nn.Module, structure: Structure, form: Form, bases: Mapping[str, Basis]) -> nn.Module:
    """A copy of the unpruned `model` in that form. It takes the same input."""
    formed, patches = copy.deepcopy(model), structure.patches
    if structure.query_decoder:
        structure.query_decoder.trim(formed, form.decoder_layers, form.queries)
    if form.image_size and isinstance(formed, DenseModel):
        formed.size = form.image_size
    elif form.image_size and structure.scaling:
        Rescaling(structure.scaling, form.image_size).attach(formed.get_submodule("model"))
    elif form.image_size:
        formed.register_forward_pre_hook(_Shrink(form.crop, form.image_size), with_kwargs=True)
        if patches:
            _resample_positions(formed, patches, form.image_size)
    for name, rank in form.ranks.items():
        layer: Any = formed.get_submodule(name)
        replace_module(formed, name, factor(layer, rank, bases.get(name)))
    for name, keep in form.tokens.items():
        assert patches is not None
        replace_module(formed, name, MergingBlock(formed.get_submodule(name), patches.parts, patches.prefix, keep))
    return formed


@dataclass(frozen=True)
class _Shrink:
    """A hook and not a wrapper, so that the model keeps its class and its weights their names."""

    crop: int | None
    size: int

    def __call__(self, _: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if args:
            return (self._shrunk(args[0]), *args[1:]), named
        return args, {name: self._shrunk(x) if getattr(x, "ndim", 0) == 4 else x for name, x in named.items()}

    def _shrunk(self, images: torch.Tensor) -> torch.Tensor:
        if self.crop:
            top, left = (max(0, int(side) - self.crop) // 2 for side in images.shape[2:])
            images = images[:, :, top : top + self.crop, left : left + self.crop]
        # No antialiasing: it blurs away detail that the teacher has learnt to expect.
        return functional.interpolate(images, (self.size, self.size), mode="bilinear")


def _resample_positions(model: nn.Module, patches: Patches, size: int) -> None:
    owner, _, attribute = patches.positions.rpartition(".")
    old, side = model.get_parameter(patches.positions).detach(), size // patches.size
    new = resample_abs_pos_embed(old, [side, side], num_prefix_tokens=old.shape[1] - patches.side**2)
    setattr(model.get_submodule(owner), attribute, nn.Parameter(new.contiguous()))
    owner, _, attribute = patches.image_size.rpartition(".")
    setattr(model.get_submodule(owner), attribute, (size, size))


def _with_decoder_depth(structure: Structure, depth: int) -> Structure:
    """Leaves out all that lies in the decoder's layers which no longer run."""
    decoder = structure.query_decoder
    assert decoder is not None

    def running(spans: tuple[Span, ...]) -> tuple[Span, ...]:
        return tuple(span for span in spans if not decoder.is_idle(span.layer, depth))

    sites = [
        replace(site, producers=running(site.producers), consumers=running(site.consumers), norms=running(site.norms))
        for site in structure.sites
        if not decoder.is_idle(site.name, depth)
    ]
    resizes = tuple(resize for resize in structure.resizes if not decoder.is_idle(resize.module, depth))
    return replace(structure, sites=tuple(site for site in sites if site.consumers or site.branch), resizes=resizes)


def formed_structure(structure: Structure, form: Form) -> Structure:
    """A factored layer reads with its first half and writes with its second. Between them lies a new site."""
    if not form:
        return structure
    if form.decoder_layers:
        structure = _with_decoder_depth(structure, form.decoder_layers)

    def half(layer: Any, which: int) -> Any:
        return f"{layer}.{which}" if layer in form.ranks else layer

    def moved(spans: tuple[Span, ...], which: int) -> tuple[Span, ...]:
        return tuple(replace(span, layer=half(span.layer, which)) for span in spans)

    def rerouted(branch: Branch) -> Branch:
        return replace(branch, entry=half(branch.entry, 0), last=half(branch.last, 1), exit=half(branch.exit, 1))

    sites = [
        replace(
            site,
            producers=moved(site.producers, 1),
            consumers=moved(site.consumers, 0),
            taps=moved(site.taps, 1),
            branch=site.branch and rerouted(site.branch),
        )
        for site in structure.sites
    ]
    for layer, rank in form.ranks.items():
        block = next((site.name for site in structure.sites if site.branch and site.branch.holds(layer)), None)
        first, second = Span(half(layer, 0)), Span(half(layer, 1))
        sites.append(Site(rank_site(layer), "rank", rank, producers=(first,), consumers=(second,), block=block))
    patches = structure.patches
    return replace(
        structure,
        sites=tuple(sites),
        taps=tuple(half(tap, 1) for tap in structure.taps),
        folds=tuple((half(conv, 1), norm) for conv, norm in structure.folds),
        stepwise=tuple(name for x in structure.stepwise for name in dict.fromkeys((half(x, 0), half(x, 1)))),
        # A block ranks its tokens by its attention.
        fixed=tuple(f"{block}.{patches.parts.attention}" for block in form.tokens) if patches else (),
    )
