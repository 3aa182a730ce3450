"""Export attention as ONNX Runtime's one fused operator, not as a chain of reshapes and products."""

from types import MethodType
from typing import Any

import torch
from timm.layers import Attention
from torch import nn
from torch.nn import functional

from slimgate.core.models.libraries.hugging_face import library
from slimgate.core.structure.layers import Wrapper
from slimgate.core.structure.tokens import MergingBlock, attend

HIDDEN = -1e4  # Enough for a softmax, and within the range of fp16.
_OPERATOR = "com.microsoft::MultiHeadAttention"


def fuse_vision_attention(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, MergingBlock):
            layer.attend = MultiHeadAttention.apply
        # The operator has no place for norms or a gate.
        is_plain = type(layer) is Attention and layer.gate is None
        if is_plain and all(isinstance(norm, nn.Identity) for norm in (layer.q_norm, layer.k_norm, layer.norm)):
            layer.forward = MethodType(_timm_forward, layer)


def use_attention(model: Any, function: Any) -> None:
    """Make a model of transformers attend by `function`. It then passes a 4-D mask on as it is."""
    library().AttentionInterface.register(_registered(function), function)
    model.config._attn_implementation = _registered(function)


def _registered(function: Any) -> str:
    return f"slimgate_{function.__name__}"


def fused_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    heads, size = int(query.shape[1]), int(query.shape[3])
    query, key, value = (x.transpose(1, 2).flatten(2) for x in (query, key, value))
    mixed = MultiHeadAttention.apply(query, key, value, bias, heads, scaling or size**-0.5)
    return mixed, None


def spelled_out_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    return functional.scaled_dot_product_attention(query, key, value, bias, scale=scaling).transpose(1, 2), None


def spell_out_attention(model: nn.Module) -> None:
    """Undoes the choice of `fused_attention`, for a runtime that imports only ONNX's standard operators."""
    if isinstance(model, Wrapper) and model.model.config._attn_implementation == _registered(fused_attention):
        use_attention(model.model, spelled_out_attention)


def attention_bias(visible: torch.Tensor) -> torch.Tensor:
    return (1 - visible.float()) * HIDDEN


def _timm_forward(layer: Any, x: torch.Tensor, attn_mask: Any = None, is_causal: bool = False) -> torch.Tensor:
    if attn_mask is not None or is_causal:
        return Attention.forward(layer, x, attn_mask, is_causal)
    query, key, value = layer.qkv(x).split(width := _inputs_of(layer.proj), 2)
    return layer.proj(MultiHeadAttention.apply(query, key, value, None, width // layer.head_dim, layer.scale))


def _inputs_of(layer: nn.Module) -> int:
    """It may be factored."""
    return next(x for x in layer.modules() if isinstance(x, nn.Linear)).in_features


class MultiHeadAttention(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, query: Any, key: Any, value: Any, bias: Any, heads: int, scale: float) -> torch.Tensor:
        if torch.compiler.is_exporting():  # Only the tracer calls `symbolic`.
            inputs = [query, key, value] + ([] if bias is None else [None, None, bias])
            like = {"dtype": query.dtype, "shape": query.shape}
            return torch.onnx.ops.symbolic(_OPERATOR, inputs, {"num_heads": heads, "scale": scale}, version=1, **like)
        return attend(query, key, value, bias, heads, scale)

    @staticmethod
    def symbolic(graph: Any, query: Any, key: Any, value: Any, bias: Any, heads: int, scale: float) -> Any:
        inputs = [query, key, value]
        if bias is not None:
            absent = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
            inputs += [absent, absent, bias]
        fused = graph.op(_OPERATOR, *inputs, num_heads_i=heads, scale_f=scale)
        return fused.setType(query.type())
