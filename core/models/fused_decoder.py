"""Export a Llama's norms, rotary embedding and grouped-query attention as ONNX Runtime's fused operators."""

from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.models.attention import MultiHeadAttention, runtime_operator

RMS_NORM = "SimplifiedLayerNormalization"


def fuse_decoder(model: nn.Module) -> None:
    """For a copy that takes its cache as `slimgate_cache`."""
    forwards: dict[str, Any] = {"LlamaAttention": _attention_forward, "LlamaRMSNorm": _norm_forward}
    for layer in model.modules():
        if forward := forwards.get(type(layer).__name__):
            layer.forward = MethodType(forward, layer)


def _norm_forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return _RmsNorm.apply(x, layer.weight, layer.variance_epsilon)


def _attention_forward(
    layer: Any,
    hidden_states: torch.Tensor,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    attention_mask: torch.Tensor,
    slimgate_cache: dict[int, tuple[torch.Tensor, torch.Tensor]],
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """The queries that share a key are laid along the tokens, so the cache is never repeated.

    The runtime's GroupQueryAttention has no fp32 kernel on CUDA, and refuses a batch of several tokens after a cache.
    """
    size, (batch, length) = layer.head_dim, hidden_states.shape[:2]
    groups, shared = layer.k_proj.out_features // size, layer.q_proj.out_features // layer.k_proj.out_features
    # The angles of these very tokens serve as the operator's table, so no length is too long for it.
    cos, sin = (x[..., : size // 2].reshape(-1, size // 2) for x in position_embeddings)
    rows = torch.arange(batch * length).reshape(batch, length)
    query, key = (_Rotary.apply(project(hidden_states), rows, cos, sin) for project in (layer.q_proj, layer.k_proj))
    key, value = (x.reshape(batch, length, groups, size).transpose(1, 2) for x in (key, layer.v_proj(hidden_states)))
    if past := slimgate_cache.get(layer.layer_idx):
        key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
    slimgate_cache[layer.layer_idx] = key, value

    query = query.reshape(batch, length, groups, shared, size).permute(0, 3, 1, 2, 4).reshape(batch, -1, groups * size)
    mixed = MultiHeadAttention.apply(query, key, value, attention_mask.repeat(1, 1, shared, 1), groups, layer.scaling)
    mixed = mixed.reshape(batch, shared, length, groups, size).permute(0, 2, 3, 1, 4)
    return layer.o_proj(mixed.reshape(batch, length, groups * shared * size)), None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        if torch.compiler.is_exporting():
            return runtime_operator(RMS_NORM, [x, weight], axis=-1, epsilon=epsilon)
        return weight * x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()

    @staticmethod
    def symbolic(graph: Any, x: Any, weight: Any, epsilon: float) -> Any:
        return graph.op(f"com.microsoft::{RMS_NORM}", x, weight, axis_i=-1, epsilon_f=epsilon).setType(x.type())


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: torch.Tensor, rows: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_exporting():
            return runtime_operator("RotaryEmbedding", [x, rows, cos, sin])
        first, second = x.unflatten(2, (-1, 2, int(cos.shape[1]))).unbind(3)
        cos, sin = (functional.embedding(rows, table)[:, :, None] for table in (cos, sin))
        return torch.stack([first * cos - second * sin, second * cos + first * sin], 3).flatten(2)

    @staticmethod
    def symbolic(graph: Any, x: Any, rows: Any, cos: Any, sin: Any) -> Any:
        return graph.op("com.microsoft::RotaryEmbedding", x, rows, cos, sin).setType(x.type())
