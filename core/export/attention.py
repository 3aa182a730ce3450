"""Export timm's attention as ONNX Runtime's one fused operator, not as a chain of reshapes and products."""

import copy
from typing import Any

import torch
from timm.layers import Attention
from torch import nn
from torch.nn import functional


def fuse_attention(model: nn.Module) -> nn.Module:
    """A copy for export, or `model` itself if it has nothing to fuse."""
    names = [
        name
        for name, layer in model.named_modules()
        # The operator has no place for norms on queries and keys.
        if isinstance(layer, Attention) and isinstance(layer.q_norm, nn.Identity)
    ]
    fused = copy.deepcopy(model) if names else model
    for name in names:
        fused.set_submodule(name, _FusedAttention(fused.get_submodule(name)).eval())
    return fused


class _FusedAttention(nn.Module):
    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads = attention.qkv, attention.proj, attention.num_heads

    def forward(self, x: torch.Tensor, **_: Any) -> torch.Tensor:
        query, key, value = self.qkv(x).split(self.proj.in_features, 2)
        return self.proj(_MultiHeadAttention.apply(query, key, value, self.heads))


class _MultiHeadAttention(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, heads: int) -> torch.Tensor:
        query, key, value = (x.reshape(*x.shape[:2], heads, -1).transpose(1, 2) for x in (query, key, value))
        return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)

    @staticmethod
    def symbolic(graph: Any, query: Any, key: Any, value: Any, heads: int) -> Any:
        return graph.op("com.microsoft::MultiHeadAttention", query, key, value, num_heads_i=heads).setType(query.type())
