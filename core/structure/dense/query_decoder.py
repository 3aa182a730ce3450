"""The decoder of DETR and its kin. Each of its layers has learnt to give the answer, so it can stop early."""

from dataclasses import dataclass
from typing import Any

from torch import nn

_FOR_EACH_LAYER = ("decoder.layers", "bbox_embed", "class_embed")


@dataclass(frozen=True)
class QueryDecoder:
    layers: str
    lists: tuple[str, ...]  # Those layers, and the heads of which each of them has its own.
    depth: int
    # How many of the encoder's best cells become queries. It is 0 where the queries are learnt, as each then has a
    # part of the image to itself.
    queries: int

    @classmethod
    def find(cls, model: Any) -> "QueryDecoder | None":
        modules, config = dict(model.named_modules()), getattr(model.model, "config", None)
        lists = [name for name, x in modules.items() if isinstance(x, nn.ModuleList) and name.endswith(_FOR_EACH_LAYER)]
        layers = next((name for name in lists if name.endswith(_FOR_EACH_LAYER[0])), None)
        if layers is None or not (queries := getattr(config, "num_queries", 0)):
            return None
        are_learnt = any(isinstance(x, nn.Embedding) and x.num_embeddings == queries for x in modules.values())
        return cls(layers, tuple(lists), len(modules[layers]), 0 if are_learnt else queries)

    def is_idle(self, name: str, depth: int | None) -> bool:
        """Whether this module no longer runs in a decoder of that depth."""
        idle = (f"{x}.{number}." for x in self.lists for number in range(depth or self.depth, self.depth))
        return f"{name}.".startswith(tuple(idle))

    def is_detached(self, name: str) -> bool:
        """Whether this layer refines the boxes between two others. No gradient reaches it, so it would seem free."""
        return bool(self.queries) and any(part in name for part in (".bbox_embed.", ".enc_"))

    def is_unsteady(self, name: str) -> bool:
        """Whether a student may lack this module, or have other queries in its rows than the teacher has."""
        return self.is_idle(name, depth=1) or self.has_picked_rows(name)

    def has_picked_rows(self, name: str) -> bool:
        return bool(self.queries) and name.startswith((self.layers.removesuffix(".layers"), *self.lists))

    def trim(self, model: Any, depth: int | None, queries: int | None) -> None:
        if depth:
            del model.get_submodule(self.layers)[depth:]
        if queries:
            model.model.config.num_queries = queries
