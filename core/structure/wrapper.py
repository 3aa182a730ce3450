from typing import Any

from torch import nn


class Wrapper(nn.Module):
    """Gives a model of transformers the call that all others have: tensors in, one tensor out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


def wide_head(model: Any) -> nn.Linear | None:
    """A last layer whose outputs for one batch would take gigabytes. Its wrapper gives what it reads as `states`."""
    return getattr(model, "head", None) if isinstance(model, Wrapper) else None
