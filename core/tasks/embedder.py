"""A text encoder with its prompts, its pooling and the layers after that, as one module that can be exported."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.tasks.text import Encoder, is_decoder_type, token_positions


class Embedder(Encoder):
    """Its model's configuration has the settings, under `embedding`."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        model.pooler = None  # BERT's own, which sentence-transformers never reads.
        self.after_pooling = build_layers(getattr(model.config, "embedding", {}))

    @property
    def is_decoder(self) -> bool:
        return is_decoder_type(self.model.config.model_type)

    def forward(
        self, input_ids: torch.Tensor, attention_mask: Any = None, token_type_ids: Any = None, prompt: Any = None
    ) -> torch.Tensor:
        settings = self.model.config.embedding
        if settings.get("prompt_ids"):
            # A model with no types may be given its prompts by position.
            if token_type_ids is not None and token_type_ids.ndim == 1:
                token_type_ids, prompt = None, token_type_ids
            prompt = torch.zeros_like(input_ids[:, 0]) if prompt is None else prompt
            mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
            input_ids, attention_mask, token_type_ids = _with_prompts(settings, prompt, input_ids, mask, token_type_ids)

        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if self.is_decoder:
            given = {"input_ids": input_ids, "attention_mask": mask, "position_ids": token_positions(mask)}
            output = self.model(**given, use_cache=False, return_dict=True)
        else:
            output = self.encode(input_ids, attention_mask, token_type_ids)
        if settings["pooling"] == "own":
            return output.get("text_embeds", output.get("pooler_output"))

        counted = mask
        if left_out := settings.get("unpooled_tokens"):
            counted = mask * (mask.cumsum(1) > input_ids.new_tensor(left_out)[prompt][:, None])
        modes = [settings["pooling"]] if isinstance(settings["pooling"], str) else settings["pooling"]
        pooled = [_pool(mode, output.last_hidden_state, mask, counted) for mode in modes]
        vectors = self.after_pooling(pooled[0] if len(pooled) == 1 else torch.cat(pooled, 1))
        if settings["normalize"]:
            vectors = functional.normalize(vectors, dim=1)
        return vectors[:, : settings["dimensions"]] if "dimensions" in settings else vectors


def _with_prompts(
    settings: dict[str, Any], prompt: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Puts each text's prompt after its start token, if it has one."""
    prompts, start = settings["prompt_ids"], settings.get("prompt_at", 1)
    longest = max(map(len, prompts))
    if not longest:
        return ids, mask, types
    own = ids.new_tensor([tokens + [0] * (longest - len(tokens)) for tokens in prompts])[prompt]
    count = ids.new_tensor([[len(tokens)] for tokens in prompts])[prompt]
    # All prompts take the room of the longest, and each text then closes up to its own.
    places = torch.ones_like(torch.cat([own, ids], 1)).cumsum(1) - 1
    sources, last = torch.where(places < start + count, places, places + longest - count), places[:, -1:]

    def inserted(tokens: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
        pieces = [tokens[:, :start], part, tokens[:, start:]] if start else [part, tokens]
        joined = torch.cat(pieces, 1).gather(1, torch.minimum(sources, last))
        return (joined * (sources <= last))[:, : settings["most_tokens"]]

    return inserted(ids, own), inserted(mask, 0 * own + 1), None if types is None else inserted(types, 0 * own)


def _pool(mode: str, states: torch.Tensor, mask: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """`counted` is the mask without the tokens of a prompt that is left out."""
    if mode == "cls" and counted is mask:
        return states[:, 0]
    if mode == "max":
        return (states - 1e4 * (1 - counted[..., None].to(states.dtype))).amax(1)
    if mode == "cls":
        counted = counted * (counted.cumsum(1) == 1)
    elif mode == "lasttoken":
        counted = counted * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    elif mode == "weightedmean":
        counted = counted * mask.cumsum(1)
    # The weights are found in fp32, since their sum may pass the range of fp16.
    weights = counted[..., None].float()
    total = weights.sum(1, keepdim=True).clamp_min(1)
    weights = weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
    return (states * weights.to(states.dtype)).sum(1)


class _Dense(nn.Module):
    """Has the names of the weights that sentence-transformers' module has."""

    def __init__(self, inputs: int, outputs: int, bias: bool, activation: str, residual: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias)
        self.activation_function = getattr(nn, activation)()
        self.residual: nn.Module | None = None
        if residual:
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        result = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class _LayerNorm(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(inputs)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.norm(vectors)


class _Normalize(nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return functional.normalize(vectors, dim=1)


def build_layers(settings: dict[str, Any]) -> nn.Sequential:
    return nn.Sequential(*map(_build_layer, settings.get("layers", [])))


def _build_layer(layer: dict[str, Any]) -> nn.Module:
    kinds = {"Dense": _Dense, "LayerNorm": _LayerNorm, "Normalize": _Normalize}
    return kinds[layer["kind"]](**{key: value for key, value in layer.items() if key != "kind"})
