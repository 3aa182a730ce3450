"""What can be pruned. A model family fills in these types; everything else derives from them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from slimgate.core.config.recipe import SiteKind
from slimgate.core.structure.dense.query_decoder import QueryDecoder
from slimgate.core.structure.resizing import Resize
from slimgate.core.structure.scaling import Scaling
from slimgate.core.structure.tokens import BlockParts

# The kept units of each site, ascending. A site that is not listed keeps all of its units.
Plan = dict[str, list[int]]
Role = Literal["producers", "consumers", "norms", "taps"]


@dataclass(frozen=True)
class Span:
    """Where a site's channels lie in a layer. After a concatenation, or in a fused QKV, a layer has several."""

    layer: str
    start: int = 0
    unit: int | None = None  # For a layer that has another number of channels in a unit than the site.


def spans(layers: Iterable[str]) -> tuple[Span, ...]:
    return tuple(map(Span, layers))


@dataclass(frozen=True)
class Branch:
    """The residual branch of a block that computes `x + branch(x)`."""

    modules: tuple[str, ...]  # These hold all its layers. When it is dropped, they pass their input on,
    exit: str  # Zeroing the output of this module zeroes the branch.
    zeroed: tuple[str, ...] = ()  # except for these, which give zero,
    paired: bool = False  # or the pair of zero and None.
    # Where `exit` is the layer `last` or a per-channel affine map of it, and only the parameter `scale` follows,
    # the refit can steer the sum. `x` is then the input of `entry`.
    entry: str | None = None
    last: str | None = None
    scale: str | None = None

    def holds(self, layer: str) -> bool:
        return any(f"{layer}.".startswith(f"{module}.") for module in self.modules)


@dataclass(frozen=True)
class Site:
    """Units that are kept or removed together with every tensor slice that belongs to them."""

    name: str
    kind: SiteKind | Literal["rank"]
    size: int
    unit: int = 1  # Channels in a unit: more than one for attention heads and groups of a convolution.
    producers: tuple[Span, ...] = ()  # Modules and bare parameters whose output channels these are.
    consumers: tuple[Span, ...] = ()  # Dense convolutions and linear layers that read the channels.
    norms: tuple[Span, ...] = ()  # Norms that take statistics across the channels.
    taps: tuple[Span, ...] = ()
    counts: tuple[str, ...] = ()  # Integer attributes of modules that shrink in proportion.
    block: str | None = None  # The block site that takes this site with it.
    branch: Branch | None = None  # For a block site, whose one unit is the branch.
    density: float = 1.0  # This is an attention's arithmetic, as a share of that in which every token sees every other.

    @property
    def width(self) -> int:
        return self.size * self.unit

    def channels(self, units: list[int], unit: int | None = None) -> torch.Tensor:
        unit = unit or self.unit
        return (torch.tensor(units, dtype=torch.long)[:, None] * unit + torch.arange(unit)).flatten()

    def unit_in(self, span: Span) -> int:
        return span.unit or self.unit

    def extent(self, span: Span) -> slice:
        return slice(span.start, span.start + self.size * self.unit_in(span))

    def kept(self, plan: Plan) -> list[int]:
        return plan.get(self.name, list(range(self.size)))


@dataclass(frozen=True)
class Patches:
    """Says what in a ViT must follow a smaller image, and where its tokens can merge."""

    size: int  # Pixels in the side of a patch,
    side: int  # and patches in that of the image.
    positions: str  # The parameter that embeds them.
    image_size: str  # The attribute that the input is checked against.
    prefix: int  # Tokens before the patches.
    blocks: tuple[str, ...]  # This is empty if the head reads more than the prefix.
    parts: BlockParts
    width: int  # A token has so many channels.


@dataclass(frozen=True)
class Structure:
    sites: tuple[Site, ...]
    taps: tuple[str, ...]  # Modules whose outputs the student learns to match.
    int8: Literal["static", "dynamic"]
    folds: tuple[tuple[str, str], ...] = ()  # A convolution, and the BatchNorm that alone reads it.
    left_whole: dict[str, str] = field(default_factory=dict)  # What cannot be pruned, and why.
    any_layout: bool = True  # Whether the model also runs in the faster, channels-last memory format.
    patches: Patches | None = None
    fixed: tuple[str, ...] = ()  # Sites that the form needs whole.
    is_traced: bool = False
    resizes: tuple[Resize, ...] = ()
    stock_heads: tuple[int, ...] = ()  # Of a language model: the sizes of an attention that its own library can build.
    fuses: bool = True  # Whether its attention is the plain one, which the runtime has as one operator.
    stepwise: tuple[str, ...] = ()  # The layers that run anew for each token that a request writes.
    scaling: Scaling | None = None  # Of a model whose outputs must be mapped back from a smaller image.
    query_decoder: QueryDecoder | None = None

    def __getitem__(self, name: str) -> Site:
        return next(site for site in self.sites if site.name == name)

    @property
    def has_heads(self) -> bool:
        return any(site.kind == "heads" for site in self.sites)

    def leaving(self, whole: Mapping[str, str]) -> "Structure":
        """Without these sites, each of which has its reason."""
        sites = tuple(site for site in self.sites if site.name not in whole)
        return replace(self, sites=sites, left_whole={**whole, **self.left_whole}) if whole else self

    def keep_all(self) -> Plan:
        return {site.name: list(range(site.size)) for site in self.sites}

    def fractions(self, plan: Plan) -> dict[str, float]:
        return {site.name: len(site.kept(plan)) / site.size for site in self.sites}

    def removes_nothing(self, plan: Plan) -> bool:
        return all(fraction == 1 for fraction in self.fractions(plan).values())

    def by_layer(self, role: Role) -> dict[str, list[tuple[Site, Span]]]:
        """The spans of each layer that has this role, in the order of its channels."""
        found = defaultdict(list)
        for site in self.sites:
            for span in getattr(site, role):
                found[span.layer].append((site, span))
        return {layer: sorted(pairs, key=lambda pair: pair[1].start) for layer, pairs in found.items()}

    def removed(self, plan: Plan, role: Role) -> dict[str, torch.Tensor]:
        """The channels that `plan` takes from each layer in this role. Layers that lose none are left out."""
        gone = {site.name: sorted(set(range(site.size)) - set(site.kept(plan))) for site in self.sites}
        return {
            layer: torch.cat([span.start + site.channels(gone[site.name], span.unit) for site, span in pairs])
            for layer, pairs in self.by_layer(role).items()
            if any(gone[site.name] for site, _ in pairs)
        }


def without(tensor: torch.Tensor, dim: int, removed: torch.Tensor | None) -> torch.Tensor:
    if removed is None:
        return tensor
    kept = torch.ones(tensor.shape[dim], dtype=torch.bool).index_fill(0, removed, False).nonzero()[:, 0]
    return tensor.index_select(dim, kept.to(tensor.device))
