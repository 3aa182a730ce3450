"""Give the models of transformers the call that all others have: tensors in, logits out."""

from typing import Any

import torch
from torch import nn


class Wrapper(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class ImageClassifier(Wrapper):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=images, return_dict=True).logits


class TextClassifier(Wrapper):
    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, return_dict=True, **types).logits


class LanguageModel(Wrapper):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> torch.Tensor:
        return self.model(**_arguments(input_ids, attention_mask)).logits

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.generate(*args, **kwargs)

    def states(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        """What `head` turns into logits."""
        return self.model.base_model(**_arguments(input_ids, attention_mask)).last_hidden_state

    @property
    def head(self) -> nn.Linear:
        return self.model.get_output_embeddings()


def token_positions(mask: torch.Tensor) -> torch.Tensor:
    """Padding takes no position, so it may stand on either side."""
    return (mask.cumsum(1) - 1) * mask


def _arguments(ids: torch.Tensor, mask: torch.Tensor | None) -> dict[str, Any]:
    positions = None if mask is None else token_positions(mask)
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": positions,
        "use_cache": False,
        "return_dict": True,
    }
