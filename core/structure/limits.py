"""The plans that are allowed: hardware multiples, a floor for each site, and limits on dropped blocks."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import PruningConfig
from slimgate.core.structure.sites import Plan, Site, Structure

_RANDOM_SPREAD = 0.25
_RANDOM_DROP_RATE = 0.3


class Limits:
    def __init__(self, structure: Structure, config: PruningConfig, free: Collection[str] | None = None) -> None:
        """Sites that are not `free` stay whole."""
        self.structure = structure
        whole = {*structure.fixed, *(x.name for x in structure.sites if free is not None and x.name not in free)}
        self.sizes = {
            site.name: [site.size] if site.name in whole else _allowed_sizes(site, config) for site in structure.sites
        }
        # The sites that must keep the same number of units.
        self.alike: dict[str, tuple[str, ...]] = {site.name: (site.name,) for site in structure.sites}
        if config.uniform:
            self._make_uniform()
        self.blocks = [site.name for site in structure.sites if 0 in self.sizes[site.name]]
        self.most_dropped = math.floor(config.max_dropped_blocks * len(self.blocks))
        self.sites = [site for site in structure.sites if len(self.sizes[site.name]) > 1]

    def _make_uniform(self) -> None:
        sites, heads = self.structure.sites, self.structure.stock_heads
        if not heads:
            raise InputError("pruning.uniform is for the language models that slimgate itself describes.")
        for site in sites:
            allowed = {"heads": heads, "block": (1,)}.get(site.kind, self.sizes[site.name])
            self.sizes[site.name] = [size for size in self.sizes[site.name] if size in allowed]
            self.alike[site.name] = tuple(other.name for other in sites if other.kind == site.kind)

    def may_drop(self, blocks: Collection[str]) -> bool:
        """Whether these may all go. One attention always stays, as no token would see another without it."""
        attentions = {site.block for site in self.structure.sites if site.kind == "heads"}
        drops_all_attention = bool(attentions) and attentions.issubset(blocks)
        return len(blocks) <= self.most_dropped and not drops_all_attention

    def _dropping(self, wanted: Iterable[str]) -> dict[str, int]:
        """The count of each block, if as many of the wanted ones go as may, in their order."""
        dropped: list[str] = []
        for block in wanted:
            if self.may_drop([*dropped, block]):
                dropped.append(block)
        return {block: 0 if block in dropped else 1 for block in self.blocks}

    def smallest_plan(self) -> Plan:
        counts = {name: sizes[0] for name, sizes in self.sizes.items()}
        return _first_units(counts | self._dropping(self.blocks))

    def random_plan(self, rng: np.random.Generator, level: float) -> Plan:
        """A plan that keeps about `level` of each site."""
        counts = {}
        for name, sizes in self.sizes.items():
            wanted = rng.normal(level, _RANDOM_SPREAD) * sizes[-1]
            counts[name] = min(sizes, key=lambda size: abs(size - wanted))
        counts = {name: counts[self.alike[name][0]] for name in counts}
        dropped = [str(name) for name in rng.permutation(self.blocks) if rng.random() < _RANDOM_DROP_RATE * (1 - level)]
        counts |= self._dropping(dropped)
        return {
            name: sorted(rng.choice(self.sizes[name][-1], count, replace=False).tolist())
            for name, count in counts.items()
        }


def _allowed_sizes(site: Site, config: PruningConfig) -> list[int]:
    if site.kind not in (*config.kinds, "rank"):
        return [site.size]
    if site.kind == "block":
        return [0, 1] if config.max_dropped_blocks else [1]
    step = 1 if site.kind == "heads" else config.multiple // math.gcd(config.multiple, site.unit)
    return [size for size in range(step, site.size, step) if size >= config.min_keep * site.size] + [site.size]


def _first_units(counts: dict[str, int]) -> Plan:
    return {name: list(range(count)) for name, count in counts.items()}
