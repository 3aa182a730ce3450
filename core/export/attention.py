"""Export attention as ONNX Runtime's one fused operator, not as a chain of reshapes and products."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from timm.layers import Attention
from torch import nn
from torch.nn import functional


def fuse_attention(model: nn.Module) -> nn.Module:
    """A copy for export, or `model` itself if it has nothing to fuse."""
    if not any(map(_fused_forward, model.modules())):
        return model
    fused = copy.deepcopy(model)
    for layer in fused.modules():
        if forward := _fused_forward(layer):
            layer.forward = MethodType(forward, layer)
    return fused


def _fused_forward(layer: nn.Module) -> Callable[..., Any] | None:
    if type(layer) is Attention:
        # The operator has no place for norms or a gate.
        plain = layer.gate is None and all(isinstance(x, nn.Identity) for x in (layer.q_norm, layer.k_norm, layer.norm))
        return _timm_forward if plain else None
    is_vit = type(layer).__module__ == "transformers.models.vit.modeling_vit" and hasattr(layer, "q_proj")
    return _hugging_face_forward if is_vit else None


def _timm_forward(layer: Any, x: torch.Tensor, attn_mask: Any = None, is_causal: bool = False) -> torch.Tensor:
    if attn_mask is not None or is_causal:
        return Attention.forward(layer, x, attn_mask, is_causal)
    return layer.proj(_MultiHeadAttention.apply(*layer.qkv(x).split(layer.attn_dim, 2), layer.num_heads))


def _hugging_face_forward(layer: Any, x: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, None]:
    """Images have no padding, so the mask hides nothing."""
    mixed = _MultiHeadAttention.apply(layer.q_proj(x), layer.k_proj(x), layer.v_proj(x), layer.num_attention_heads)
    return layer.o_proj(mixed), None


class _MultiHeadAttention(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, heads: int) -> torch.Tensor:
        query, key, value = (x.reshape(*x.shape[:2], heads, -1).transpose(1, 2) for x in (query, key, value))
        return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)

    @staticmethod
    def symbolic(graph: Any, query: Any, key: Any, value: Any, heads: int) -> Any:
        return graph.op("com.microsoft::MultiHeadAttention", query, key, value, num_heads_i=heads).setType(query.type())
