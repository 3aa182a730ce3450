"""One vector for each image: what a backbone gives with no classifier."""

from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.data.batch import Entry
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.source import TeacherSource
from slimgate.core.structure.layers import Wrapper
from slimgate.core.tasks.embedding import NEIGHBOURS, Embedding, nearest
from slimgate.core.tasks.images import IMAGE_KEYS, OnImages, check_patches, with_processor
from slimgate.core.tasks.measured import Measure
from slimgate.core.tasks.plugin import TeacherOptions

_VOTE_TEMPERATURE = 0.07  # DINO's evaluation has the same.


class ImageEmbedder(Wrapper):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if model.config.model_type == "vit":
            model.pooler = None  # Most checkpoints have none, and the class token is what is used.
        if getattr(model.config, "fixed_positions", False):
            model.embeddings.interpolate_pos_encoding = MethodType(_own_positions, model.embeddings)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = self.model(pixel_values=images, return_dict=True)
        pooled = output.get("image_embeds", output.get("pooler_output"))
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def _own_positions(embeddings: Any, *_: Any) -> torch.Tensor:
    return embeddings.position_embeddings


class ImageEmbedding(Embedding, OnImages):
    keys = IMAGE_KEYS
    auto_class, wrapper = "AutoModel", ImageEmbedder
    fewest, counted = "ten images", "images"
    cpu_share = 0.3  # An image teaches with each value of its vector, and the refit leaves little to learn.

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        is_backbone = hugging_face.has_head(listing.name, "IMAGE_CLASSIFICATION") and "text_config" not in config
        if not (is_backbone or hugging_face.tower_task(listing.name) == listing.task):
            raise InputError(f"{repository} is no plain backbone for images. {hugging_face.AS_A_MODULE}")
        return with_processor(listing, repository)

    def find_heads(self, model: nn.Module, shape: tuple[int, ...]) -> list[str]:
        with torch.no_grad():
            output = model(torch.zeros(2, *shape))
        if not (isinstance(output, torch.Tensor) and output.ndim == 2 and output.shape[1] > 1):
            raise InputError(f"An embedder must return one vector for each image. {hugging_face.AS_A_MODULE}")
        return []

    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        if options.train is True:
            raise InputError("train_teacher.enabled is not for image-embedding: give a trained model.")
        if source.architecture.library == "torchvision":
            raise InputError(
                "A model of torchvision ends in its classifier. Take timm's, or give a module without one."
            )
        model: Any
        model, architecture, preprocessing = self.build(source, options.size, options.seed)
        if (architecture.library, architecture.name) == ("transformers", "dinov2"):
            # The library resamples the positions in every call, which would be a part of both files.
            side, embeddings = preprocessing.image_size, model.model.embeddings
            check_patches(side, embeddings.patch_size)
            tokens = torch.zeros(1, 1 + (side // embeddings.patch_size) ** 2, model.model.config.hidden_size)
            positions = {
                "model.embeddings.position_embeddings": embeddings.interpolate_pos_encoding(tokens, side, side)
            }
            args = architecture.args | {"image_size": side, "fixed_positions": True}
            architecture, state = architecture.model_copy(update={"args": args}), model.state_dict() | positions
            (model := architecture.build(options.seed)).load_state_dict(state)
        return Bundle(model.eval(), ModelSpec(architecture=architecture, preprocessing=preprocessing, labels=[])), False

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        """Classes only judge, so the splits need not share them. They count where they group a split's images."""
        splits = []
        for split in super().list_splits(path, columns):
            classes = {sample.label for sample in split}
            counts = None not in classes and 1 < len(classes) <= len(split) / 2
            splits.append([x._replace(label=None, truth=(str(x.label),) if counts else ()) for x in split])
        return splits

    def across(self, asking: torch.Tensor, indexed: torch.Tensor, truth: list[Entry]) -> list[Measure]:
        """Each image's nearest others in its own split vote on its class."""
        if len(truth) < 2 or not all(entry.sample.truth for entry in truth):
            return []
        numbers = {name: n for n, name in enumerate(sorted({entry.sample.truth for entry in truth}))}
        classes = torch.tensor([numbers[entry.sample.truth] for entry in truth])
        cosines, found = nearest(asking, indexed, torch.arange(len(truth)), min(NEIGHBOURS, len(truth) - 1))
        voted = classes[found]
        votes = ((voted[:, :, None] == voted[:, None]) * (cosines / _VOTE_TEMPERATURE).softmax(1)[:, None]).sum(2)
        return [Measure("k-NN accuracy", (voted.gather(1, votes.argmax(1, True))[:, 0] == classes).numpy())]
