"""Find the description that fits a model."""

from collections.abc import Callable
from typing import Any

from torch import nn

from slimgate.core.families.swin import describe_swin
from slimgate.core.families.traced import describe_traced
from slimgate.core.families.vit import describe_hugging_face_vit, describe_timm_vit
from slimgate.core.models.hugging_face import LogitsOnly
from slimgate.core.pruning.sites import Structure

# By the name of the class, so that no library is imported for a family that is not in use.
# A description gives None for a variant that it does not cover.
_FAMILIES: dict[str, Callable[[Any], Structure | None]] = {
    "timm.models.vision_transformer.VisionTransformer": describe_timm_vit,
    "timm.models.deit.VisionTransformerDistilled": describe_timm_vit,
    "timm.models.swin_transformer.SwinTransformer": describe_swin,
    "transformers.models.vit.modeling_vit.ViTForImageClassification": describe_hugging_face_vit,
}


def describe(model: nn.Module, shape: tuple[int, ...]) -> Structure:
    """The sites of an unpruned model that takes images of this shape."""
    kind = type(model.model if isinstance(model, LogitsOnly) else model)
    family = _FAMILIES.get(f"{kind.__module__}.{kind.__qualname__}")
    return (family(model) if family else None) or describe_traced(model, shape)
