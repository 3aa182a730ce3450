"""A language model as it is served: a call takes new tokens and the cache, and gives logits and the new cache."""

from typing import Any

import torch
from torch import nn

from slimgate.core.data.batch import IDS, MASK, Inputs
from slimgate.core.models.attention import attention_bias, use_attention
from slimgate.core.models.onnx_file import PAST

# Keys and values by layer, each as (batch, head, token, channel).
_Cache = dict[int, tuple[torch.Tensor, torch.Tensor]]


class CachedStep(nn.Module):
    """Takes over `model`. Layers differ in their numbers of heads, and one without attention has no cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        use_attention(model, cached_attention)
        self._blank: _Cache = {}
        token = torch.ones(1, 1, dtype=torch.long, device=model.device)
        with torch.no_grad():
            self._run(token, token, self._blank)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, *past: torch.Tensor) -> tuple[Any, ...]:
        """The mask covers the cached tokens and the new ones."""
        cache = dict(zip(self._blank, zip(past[::2], past[1::2], strict=True), strict=True))
        logits = self._run(input_ids, attention_mask, cache)
        return logits, *(tensor for layer in self._blank for tensor in cache[layer])

    def with_blank_cache(self, inputs: Inputs) -> Inputs:
        """Zeros for the tokens that the mask has beyond the ids."""
        length = inputs.tensors[MASK].shape[1] - inputs.tensors[IDS].shape[1]
        cache = {
            f"{PAST}.{layer}.{part}": x.new_zeros(inputs.samples, x.shape[1], length, x.shape[3])
            for layer, pair in self._blank.items()
            for part, x in zip(("key", "value"), pair, strict=True)
        }
        return Inputs(inputs.tensors | cache)

    def _run(self, ids: torch.Tensor, mask: torch.Tensor, cache: _Cache) -> torch.Tensor:
        places, cached = torch.arange(mask.shape[1], device=mask.device), mask.shape[1] - ids.shape[1]
        visible = (places <= places[cached:, None]) & mask[:, None, None].bool()
        return self.model(
            input_ids=ids,
            attention_mask=attention_bias(visible).to(self.model.dtype),
            position_ids=token_positions(mask)[:, cached:],
            use_cache=False,
            return_dict=True,
            slimgate_cache=cache,
        ).logits


def cached_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor,
    scaling: float,
    slimgate_cache: _Cache,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """In standard operators. Queries broadcast over the keys that they share, so the cache is never repeated."""
    groups, heads, size = int(key.shape[1]), int(query.shape[1]), int(query.shape[3])
    if past := slimgate_cache.get(module.layer_idx):
        key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
    slimgate_cache[module.layer_idx] = key, value
    grouped = (query * scaling).reshape(query.shape[0], groups, heads // groups, -1, size)
    weights = (grouped @ key.transpose(2, 3)[:, :, None] + bias[:, :, None]).softmax(-1)
    return (weights @ value[:, :, None]).reshape(query.shape[0], heads, -1, size).transpose(1, 2), None


def token_positions(mask: torch.Tensor) -> torch.Tensor:
    """Padding takes no position, so it may stand on either side."""
    return (mask.cumsum(1) - 1) * mask
