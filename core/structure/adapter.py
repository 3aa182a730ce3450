"""Gives any module the call that all others have: tensors in, one tensor out."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from slimgate.core.structure.layers import SignalConv, replace_module
from slimgate.core.structure.scaling import Scaling


class Adapter(nn.Module):
    apart: list[tuple[int, ...]] | None = None  # The shape of each output, for the file, which does not join them.

    def __init__(self, model: nn.Module, keywords: list[str], scaling: Scaling | None = None) -> None:
        """Without `keywords`, the inputs are passed by position."""
        super().__init__()
        self.model, self.keywords, self.scaling = model.float(), keywords, scaling
        self.adapt_convolutions()

    def adapt_convolutions(self) -> None:
        for name, layer in list(self.named_modules()):
            if type(layer) is nn.Conv1d and not (layer._forward_pre_hooks or layer._forward_hooks):
                replace_module(self, name, SignalConv.of(layer))

    def call(self, *tensors: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.keywords, tensors, strict=True))) if self.keywords else self.model(*tensors)

    def forward(self, *tensors: torch.Tensor) -> Any:
        parts = [part for _, part in leaves(self.call(*tensors))]
        # A model that ends in `squeeze()` gives a batch of one no axis.
        if self.apart:
            return tuple(part.reshape(-1, *shape) for part, shape in zip(parts, self.apart, strict=True))
        return torch.cat([part.reshape(len(tensors[0]), -1) for part in parts], 1)

    def restore_convolutions(self) -> None:
        for name, layer in list(self.named_modules()):
            if isinstance(layer, SignalConv):
                replace_module(self, name, layer.restored())


def leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """All that nested tuples, lists and dicts hold but None, each with the keys that lead to it."""
    if isinstance(tree, Mapping | list | tuple):
        for key, inner in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(inner, (*path, key))
    elif tree is not None:
        yield path, tree


def mapped(tree: Any, change: Any) -> Any:
    """The same nesting, with each leaf changed."""
    if isinstance(tree, Mapping):
        return {key: mapped(inner, change) for key, inner in tree.items()}
    if isinstance(tree, list | tuple):
        return [mapped(inner, change) for inner in tree]
    return None if tree is None else change(tree)
