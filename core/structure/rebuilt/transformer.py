"""A transformer as a stack of residual sub-layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.structure.families.sublayers import Sublayer

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}
# The keys and values that each attention has seen, as (batch, head, token, channel).
Cache = dict[nn.Module, tuple[torch.Tensor, torch.Tensor]]


@dataclass
class Context:
    """What the attentions of one pass share. A bias is added to their scores."""

    bias: torch.Tensor | None = None
    source: torch.Tensor | None = None  # The encoder's states.
    source_bias: torch.Tensor | None = None
    buckets: torch.Tensor | None = None  # These are T5's relative positions, as (query, key).
    cache: Cache | None = None


class Attention(nn.Module):
    def __init__(self, projections: list[nn.Linear], head_size: int, scale: float, is_cross: bool = False) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = projections
        self.head_size, self.scale, self.is_cross = head_size, scale, is_cross
        self.heads = self.query.out_features // head_size
        self.position_bias: nn.Parameter | None = None  # The shape is (bucket, head).

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        query, bias = self._by_head(self.query(x)), context.source_bias if self.is_cross else context.bias
        if self.position_bias is not None:
            relative = self.position_bias[context.buckets].permute(2, 0, 1).to(query.dtype)
            bias = relative if bias is None else bias + relative
        keys, values = self._remembered(x, context)
        mixed = functional.scaled_dot_product_attention(query, keys, values, bias, scale=self.scale)
        return self.output(mixed.transpose(1, 2).flatten(2))

    def keys_and_values(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._by_head(self.key(states)), self._by_head(self.value(states))

    def _remembered(self, x: torch.Tensor, context: Context) -> tuple[torch.Tensor, torch.Tensor]:
        earlier = None if context.cache is None else context.cache.get(self)
        if self.is_cross:
            assert context.source is not None
            keys, values = earlier or self.keys_and_values(context.source)
        else:
            keys, values = self.keys_and_values(x)
            if earlier:
                keys, values = torch.cat([earlier[0], keys], 2), torch.cat([earlier[1], values], 2)
        if context.cache is not None:
            context.cache[self] = keys, values
        return keys, values

    def _by_head(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(2, (self.heads, self.head_size)).transpose(1, 2)


class Mlp(nn.Module):
    def __init__(self, first: nn.Linear, last: nn.Linear, activation: str, factor: nn.Linear | None = None) -> None:
        """In a gated MLP, the activations are multiplied by what `factor` gives."""
        super().__init__()
        self.first, self.factor, self.last, self.activation = first, factor, last, activation

    def forward(self, x: torch.Tensor, _: Context) -> torch.Tensor:
        hidden = ACTIVATIONS[self.activation](self.first(x))
        return self.last(hidden if self.factor is None else hidden * self.factor(x))


class Residual(nn.Module):
    def __init__(self, branch: Attention | Mlp, norm: nn.Module, norms_first: bool) -> None:
        super().__init__()
        self.branch, self.norm, self.norms_first = branch, norm, norms_first

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        if self.norms_first:
            return x + self.branch(self.norm(x), context)
        return self.norm(x + self.branch(x, context))


class Stack(nn.Module):
    def __init__(self, layers: list[Residual], first_norm: nn.Module | None, last_norm: nn.Module | None) -> None:
        super().__init__()
        self.first_norm, self.layers = first_norm or nn.Identity(), nn.ModuleList(layers)
        self.last_norm = last_norm or nn.Identity()

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        x = self.first_norm(x)
        for layer in self.layers:
            x = layer(x, context)
        return self.last_norm(x)

    def attentions(self) -> list[Attention]:
        return [module for module in self.modules() if isinstance(module, Attention)]

    def sublayers(self) -> Iterator[Sublayer]:
        """The first attention of each kind stays: a decoder reads its position from the cache, and needs its source."""
        kinds_seen = set()
        for layer in self.layers:
            assert isinstance(layer, Residual)
            branch, norm = layer.branch, layer.norm if layer.norms_first else None
            if isinstance(branch, Mlp):
                firsts = [branch.first] if branch.factor is None else [branch.first, branch.factor]
                yield Sublayer(branch, firsts, branch.last, norm=norm)
                continue
            yield Sublayer(
                branch,
                [branch.query, branch.key, branch.value],
                branch.output,
                norm=norm,
                heads=branch.heads,
                counts=["heads"],
                head_columns=[] if branch.position_bias is None else ["position_bias"],
                droppable=branch.is_cross in kinds_seen,
            )
            kinds_seen.add(branch.is_cross)


class FrameConv(nn.Module):
    """A convolution over time and its GELU, on (batch, frame, channel).

    It is a linear layer on windows of frames, so that it is pruned and rounded as all other layers are.
    """

    def __init__(self, conv: nn.Conv1d, norm: nn.Module | None = None) -> None:
        super().__init__()
        self.size, self.stride, self.padding = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
        self.linear = nn.Linear(self.size * conv.in_channels, conv.out_channels, False, "meta")
        self.linear.weight = nn.Parameter(conv.weight.detach().transpose(1, 2).flatten(1).contiguous())
        self.linear.bias = conv.bias  # type: ignore[assignment]
        self.norm = norm or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        windows = functional.pad(x, (0, 0, self.padding, self.padding)).unfold(1, self.size, self.stride)
        x = self.linear(windows.transpose(2, 3).flatten(2))
        if isinstance(self.norm, nn.InstanceNorm1d):
            # Each channel is standardised over time. The module itself would need the frames last.
            variance, mean = torch.var_mean(x.float(), 1, correction=0, keepdim=True)
            return functional.gelu(
                torch.addcmul(self.norm.bias, x - mean, self.norm.weight * (variance + self.norm.eps).rsqrt())
            )
        return functional.gelu(self.norm(x))
