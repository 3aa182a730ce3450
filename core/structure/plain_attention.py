"""PyTorch's own attention, in plain linear layers that hooks see and that can be sliced."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional


class PlainAttention(nn.Module):
    """Is called as `nn.MultiheadAttention` is."""

    # With these, the encoder layers do not take their fused path.
    in_proj_bias, _qkv_same_embed_dim = None, False

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.batch_first, self.head_dim, self.dropout = original.batch_first, original.head_dim, original.dropout
        for size in ("embed_dim", "kdim", "num_heads", "vdim"):  # The caller's code may read these.
            setattr(self, size, getattr(original, size))
        apart = original.q_proj_weight, original.k_proj_weight, original.v_proj_weight
        weights = apart if original.in_proj_weight is None else original.in_proj_weight.chunk(3)
        biases = [None] * 3 if original.in_proj_bias is None else original.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(linear_of, weights, biases)
        self.out_proj = linear_of(original.out_proj.weight, original.out_proj.bias)

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_padding_mask: torch.Tensor | None = None,
        need_weights: bool = True,
        attn_mask: torch.Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # This is only a hint about the mask.
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if query.ndim == 2:  # The input has no batch.
            axis, padding = int(not self.batch_first), None if key_padding_mask is None else key_padding_mask[None]
            query, key, value = (x.unsqueeze(axis) for x in (query, key, value))
            output, weights = self.forward(query, key, value, padding, need_weights, attn_mask, average_attn_weights)
            return output.squeeze(axis), None if weights is None else weights[0]
        given = [x if self.batch_first else x.transpose(0, 1) for x in (query, key, value)]
        query, key, value = (
            project(x).reshape(*x.shape[:2], -1, self.head_dim).transpose(1, 2)
            for project, x in zip((self.q_proj, self.k_proj, self.v_proj), given, strict=True)
        )
        biases = [] if key_padding_mask is None else [_bias(key_padding_mask, query)[:, None, None]]
        if attn_mask is not None:
            shape = (query.shape[0], -1, *attn_mask.shape[1:]) if attn_mask.ndim == 3 else attn_mask.shape
            biases.append(_bias(attn_mask, query).reshape(shape))
        bias = sum(biases[1:], biases[0]) if biases else None
        mixed = functional.scaled_dot_product_attention(query, key, value, bias, self.dropout * self.training)
        output, weights = self.out_proj(mixed.transpose(1, 2).flatten(2)), None
        if need_weights:  # Seldom read, and then they are no part of the file.
            weights = (query @ key.transpose(2, 3) * self.head_dim**-0.5 + (0 if bias is None else bias)).softmax(3)
            weights = weights.mean(1) if average_attn_weights else weights
        return output if self.batch_first else output.transpose(0, 1), weights


def _bias(mask: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return mask.to(like.dtype) if mask.is_floating_point() else torch.where(mask, -torch.inf, 0.0).to(like.dtype)


def linear_of(weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), False, "meta")
    layer.weight = nn.Parameter(weight.detach().clone())
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone())
    return layer


class TurnedEncoderLayer(nn.TransformerEncoderLayer):
    """Takes the tokens first, as the default does, and shows its own layers the batch first."""

    def forward(self, src: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().forward(src.transpose(0, 1), *args, **kwargs).transpose(0, 1)


class TurnedDecoderLayer(nn.TransformerDecoderLayer):
    def forward(self, tgt: torch.Tensor, memory: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().forward(tgt.transpose(0, 1), memory.transpose(0, 1), *args, **kwargs).transpose(0, 1)
