"""Blocks of a ViT that merge tokens between their attention and their MLP. Every shape is static."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

# Takes query, key and value as (batch, token, channel), a bias or None, the number of heads and the scale.
Attend = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class BlockParts:
    """The modules of a pre-norm block, by their names inside it and in the order in which they run."""

    norm: str
    attention: str
    projections: tuple[str, ...]  # These make query, key and value, or one makes all three.
    head_norms: tuple[str, ...]  # These normalise query and key.
    after_attention: tuple[str, ...]
    mlp: tuple[str, ...]  # Its norm comes first.


class Groups(NamedTuple):
    """What the merges so far have made of the patches."""

    sizes: torch.Tensor  # (batch, merged token): the patches in each.
    of_patch: torch.Tensor  # (batch, patch): the merged token that holds it.

    def pool(self, patches: torch.Tensor) -> torch.Tensor:
        """The mean of each group, of another model's patch tokens."""
        total = patches.new_zeros(*self.sizes.shape, patches.shape[2], dtype=torch.float32)
        return total.scatter_add(1, _widened(self.of_patch, patches), patches.float()) / self.sizes[..., None]


def groups_of(tokens: torch.Tensor) -> Groups | None:
    """They travel on a block's output, since the model hands nothing else to the next block."""
    return getattr(tokens, "groups", None)


def attend(query: Any, key: Any, value: Any, bias: Any, heads: int, scale: float) -> torch.Tensor:
    query, key, value = (x.reshape(*x.shape[:2], heads, -1).transpose(1, 2) for x in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, bias, scale=scale).transpose(1, 2).flatten(2)


class MergingBlock(nn.Module):
    """Takes over a block's modules under their own names, and leaves `keep` patch tokens behind the `prefix`.

    A merged token draws the attention of all its patches, so merging equal tokens changes nothing.
    """

    def __init__(self, block: nn.Module, parts: BlockParts, prefix: int, keep: int | None) -> None:
        super().__init__()
        for name, child in block.named_children():
            self.add_module(name, child)
        self.parts, self.prefix, self.keep = parts, prefix, keep
        self.attend: Attend = attend
        self.train(block.training)

    def forward(self, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        groups = groups_of(x)
        x, attention = self.attended(x, groups)
        if self.keep == 0:
            x, groups = x[:, : self.prefix], None
        elif self.keep is not None and self.keep < int(x.shape[1]) - self.prefix:
            patches, groups = merge(x[:, self.prefix :], *self.rank(x, attention), self.keep, groups)
            x = torch.cat([x[:, : self.prefix], patches], 1)
        x = self.finished(x)
        x.groups = groups  # type: ignore[attr-defined]
        return x

    def attended(self, x: torch.Tensor, groups: Groups | None) -> tuple[torch.Tensor, torch.Tensor]:
        """The stream after the attention, and how much of the class token's attention each patch token has."""
        parts, count = self.parts, int(x.shape[1])
        normed, size = self._run([parts.norm], x), self.get_submodule(parts.attention).head_dim
        assert isinstance(size, int)
        projected = [self._run([name], normed) for name in parts.projections]
        query, key, value = projected if len(projected) > 1 else projected[0].split(int(projected[0].shape[2]) // 3, 2)
        heads = int(query.shape[2]) // size
        if parts.head_norms:
            query, key = (
                self._run([name], y.reshape(-1, count, heads, size)).flatten(2)
                for name, y in zip(parts.head_norms, (query, key), strict=True)
            )
        logits = (query[:, :1] * key).reshape(-1, count, heads, size).sum(3).float() * size**-0.5
        bias = None
        if groups:
            weights = torch.cat([torch.zeros_like(logits[:, : self.prefix, 0]), groups.sizes.log()], 1)
            logits = logits + weights[..., None]
            bias = weights[:, None, None].repeat(1, 1, count, 1).to(value.dtype)
        mixed = self.attend(query, key, value, bias, heads, size**-0.5)
        return x + self._run(parts.after_attention, mixed), logits.detach().softmax(1).mean(2)[:, self.prefix :]

    def rank(self, x: torch.Tensor, attention: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The patch tokens, the most needed first, and their cosines.

        A token is needed as far as it draws attention and differs from all that draw more.
        """
        features = functional.normalize(self._run(self.parts.mlp[:1], x.detach())[:, self.prefix :].float(), dim=2)
        with torch.autocast(x.device.type, enabled=False):
            cosines = features @ features.transpose(1, 2)
        nearest = torch.where(attention[:, None] > attention[:, :, None], cosines, -1.0).amax(2)
        return (attention * (1 - nearest)).topk(int(attention.shape[1])).indices, cosines

    def finished(self, x: torch.Tensor) -> torch.Tensor:
        return x + self._run(self.parts.mlp, x)

    def _run(self, names: Iterable[str], x: torch.Tensor) -> torch.Tensor:
        for name in names:
            x = self.get_submodule(name)(x)
        return x


def merge(
    patches: torch.Tensor, order: torch.Tensor, cosines: torch.Tensor, keep: int, groups: Groups | None
) -> tuple[torch.Tensor, Groups]:
    """Each token after the first `keep` of `order` joins the one among those that it is most like."""
    count, staying, going = int(order.shape[1]), order[:, :keep], order[:, keep:]
    sizes = groups.sizes if groups else torch.ones_like(cosines[:, 0])
    rows = cosines.gather(1, _widened(going, cosines))
    joins = rows.gather(2, staying[:, None].expand(-1, count - keep, -1)).argmax(2)
    places = torch.arange(keep, device=order.device)
    arriving = (joins[:, None] == places[:, None]).to(sizes.dtype) * sizes.gather(1, going)[:, None]
    own = sizes.gather(1, staying)
    total = own + arriving.sum(2)
    merged = patches.gather(1, _widened(staying, patches)) * (own / total)[..., None].to(patches.dtype)
    merged = merged + (arriving / total[..., None]).to(patches.dtype) @ patches.gather(1, _widened(going, patches))
    of_token = torch.cat([places.expand_as(staying), joins], 1).gather(1, order.argsort(1))
    return merged, Groups(total, of_token.gather(1, groups.of_patch) if groups else of_token)


@contextmanager
def unmerged(model: nn.Module) -> Iterator[None]:
    """Within it all tokens stay, so that they line up with the teacher's."""
    blocks = {block: block.keep for block in model.modules() if isinstance(block, MergingBlock)}
    for block in blocks:
        block.keep = None
    try:
        yield
    finally:
        for block, keep in blocks.items():
            block.keep = keep


def _widened(index: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return index[..., None].expand(-1, -1, int(like.shape[2]))
