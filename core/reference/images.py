"""Images, through the transform and the model of timm, torchvision or transformers, or through the user's module."""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from PIL import Image, ImageOps
from timm.data import create_transform, resolve_data_config
from timm.layers import PatchEmbed
from timm.models.vision_transformer import VisionTransformer

from slimgate.core.data.batch import IMAGES
from slimgate.core.data.dataset import Split
from slimgate.core.data.decoding import read_image_file
from slimgate.core.data.images import Preprocessing
from slimgate.core.models.libraries import hugging_face, processors
from slimgate.core.models.libraries.by_name import is_named_in_timm
from slimgate.core.models.libraries.hub import IMAGE_EMBEDDING, read_json
from slimgate.core.models.weights import load_weights
from slimgate.core.reference import heads, transformers_models
from slimgate.core.reference.comparison import LibraryCheck, Subject, by_size
from slimgate.core.reference.differences import compare_outputs, compare_pixels, compare_vectors
from slimgate.core.reference.served_path import FileCall, Trace
from slimgate.core.serving import pixels
from slimgate.core.serving.requests import Request
from slimgate.core.structure.adapter import leaves

_LOOKED_AT = 32  # Images, among which the smallest and the largest are found.
_SAVED_BY_TIMM = {"num_classes", "num_features", "pretrained_cfg"}  # A config.json that was written by hand lacks some.


def photo_requests(split: Split) -> Iterator[tuple[str, Request]]:
    sizes = {}
    for sample in split.samples[:: len(split.samples) // _LOOKED_AT + 1]:
        size = Image.open(io.BytesIO(read_image_file(split.root, sample.name))).size
        # A library would resize all of a long strip, which can take gigabytes.
        if max(size) <= pixels.LONGEST_STRIP * min(size):
            sizes[sample.name] = size[0] * size[1]
    for name in by_size(list(sizes), sizes.__getitem__):
        yield name, {"image": read_image_file(split.root, name)}


class ImageCheck(LibraryCheck):
    """The pixels are compared first. Then the library's model takes slimgate's, whose rounding it would amplify."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        assert isinstance(subject.teacher.spec.preprocessing, Preprocessing)
        self._preprocessing = subject.teacher.spec.preprocessing
        self._mode = "L" if len(self._preprocessing.mean) == 1 else "RGB"
        self._embeds = self.source.architecture.task == IMAGE_EMBEDDING
        self._has_own_settings = self.source.origin.mean is not None or self.source.origin.crop_pct is not None
        self._transform: Any = None  # Stays None where the recipe, and not the library, says how images are prepared.
        self._pipeline: Any = None

    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        return photo_requests(split)

    def load_library(self) -> str:
        library = self.source.architecture.library
        if library == "transformers":
            return self._load_transformers()
        self._model = self._load_timm() if library == "timm" else self._load_checkpoint()
        heads.fit_heads(self.subject, self._model)
        if library == "torchvision" and not self._has_own_settings:
            preset = torchvision.models.get_model_weights(self.source.architecture.name)["DEFAULT"].transforms()
            self._transform = preset if self._is_own_size(preset.crop_size[0]) else None
        return "the module itself" if library == "python" else f"{library}'s transform and model"

    def compare(self, trace: Trace) -> None:
        (call,) = trace.calls
        image, tolerance = self._open(trace.request["image"]), self.subject.tolerance
        if self._transform:
            compare_pixels(call.inputs[IMAGES], self._transform(image)[None].numpy(), self._preprocessing.std)

        our_pixels = torch.tensor(call.inputs[IMAGES])
        if self._embeds:
            vector = self._embed(our_pixels).numpy()
            compare_vectors(call.outputs[0], vector, tolerance, "outputs")
            compare_vectors(np.array(trace.answer["embedding"]), vector, tolerance, "answers")
            return
        logits, scores = self._ask_pipeline(image, our_pixels) if self._pipeline else self._ask_model(our_pixels, call)
        allowed = compare_outputs(call.outputs[0], logits.numpy(), tolerance, heads.least_scale(self.subject))
        heads.compare_scores(self.subject, trace.answer, scores, allowed)

    def _open(self, content: bytes) -> Image.Image:
        image: Image.Image = Image.open(io.BytesIO(content))
        if image.has_transparency_data or pixels.has_16_bits(image, image.format):
            # The libraries drop the transparency and clip at 255, where slimgate reads what a viewer would show.
            image = pixels.decode(content, self._preprocessing.bit_depth)
        else:
            image = ImageOps.exif_transpose(image)
        return image.convert(self._mode)

    def _is_own_size(self, side: int) -> bool:
        return not self.subject.resized or side == self._preprocessing.image_size

    def _load_checkpoint(self) -> Any:
        """No library reads what a training script has saved. The model is still the one that its code builds."""
        architecture = self.source.architecture
        model = architecture.as_written(seed=0)
        if self.source.weights:  # Otherwise the module brings its weights along.
            names = [name for name in self.teacher.spec.architecture.heads if f"{name}.weight" in model.state_dict()]
            load_weights(model, architecture, names, self.source)
        return model.float()

    def _load_timm(self) -> Any:
        architecture, origin, weights = self.source.architecture, self.source.origin, Path(str(self.source.weights))
        args: dict[str, Any] = origin.args | ({"num_classes": 0} if self._embeds else {})
        settings: dict[str, Any] = origin.model_dump(include={"mean", "std", "crop_pct"}, exclude_none=True)
        is_readable = not origin.architecture and weights.suffix == ".safetensors"
        if is_readable and is_named_in_timm(origin.id):
            downloaded = {"file": str(weights), "custom_load": False}
            model = timm.create_model(architecture.name, pretrained=True, pretrained_cfg_overlay=downloaded, **args)
        elif is_readable and read_json(weights.with_name("config.json")).keys() >= _SAVED_BY_TIMM:
            model = timm.create_model(f"local-dir:{weights.parent}", pretrained=True, **args)
        else:
            model, settings = self._load_checkpoint(), dict(self.source.preprocessing)

        shape = self._preprocessing.shape
        if self.subject.resized and isinstance(model, VisionTransformer) and isinstance(model.patch_embed, PatchEmbed):
            model.set_input_size(img_size=shape[1:])
        # timm's data settings do not follow the arguments of a model, so its users give them again.
        if self.subject.resized or "img_size" in architecture.args:
            settings["input_size"] = shape
        if shape[0] == 1 or len(origin.mean or ()) == 1:
            settings |= {"mean": self._preprocessing.mean, "std": self._preprocessing.std}
            settings["input_size"] = shape
        self._transform = create_transform(**resolve_data_config(settings, model=model))
        return model.eval()

    def _load_transformers(self) -> str:
        self._model = transformers_models.load_model(self.subject)
        folder = transformers_models.folder_with(self.source, *processors.FILES)
        # Where two pixels are equally near, Pillow and torchvision may each take the other one.
        backend = "pil" if self._preprocessing.interpolation == "nearest" else None
        processor = processors.load_image_processor(hugging_face.library(), folder, backend=backend)

        def transform(image: Image.Image) -> torch.Tensor:
            return processor(image, return_tensors="pt").pixel_values[0]

        own_size = transform(Image.new(self._mode, (64, 64))).shape[-1]
        if not self._has_own_settings and self._is_own_size(own_size):
            self._transform = transform
        if self._embeds:
            return "transformers' processor and model"
        heads.fit_transformers_heads(self.subject, self._model)
        self._pipeline = hugging_face.library().pipeline(
            "image-classification", self._model, image_processor=processor, device="cpu"
        )
        return "transformers' pipeline"

    def _embed(self, our_pixels: torch.Tensor) -> torch.Tensor:
        if self.source.architecture.library != "transformers":
            return self._model(our_pixels)
        if hasattr(self._model, "get_image_features"):
            return self._model.get_image_features(pixel_values=our_pixels).pooler_output
        output = self._model(pixel_values=our_pixels)
        pooled = output.get("image_embeds", output.get("pooler_output"))
        # Most checkpoints of ViT have no weights for its pooler, so its users take the class token.
        return output.last_hidden_state[:, 0] if pooled is None or self._model.config.model_type == "vit" else pooled

    def _ask_pipeline(self, image: Image.Image, our_pixels: torch.Tensor) -> tuple[torch.Tensor, np.ndarray]:
        features = hugging_face.library().BatchFeature({"pixel_values": our_pixels})
        self._pipeline.image_processor = lambda **_: features
        with transformers_models.watching(self._model) as calls:
            scores = heads.pipeline_scores(self.subject, self._pipeline, image)
        return calls[0].output.logits, scores

    def _ask_model(self, our_pixels: torch.Tensor, call: FileCall) -> tuple[torch.Tensor, np.ndarray]:
        """A module of the user's may give several tensors. The logits are the one that is nearest to the file's."""
        ours = torch.tensor(call.outputs[0]).ravel()

        def distance(tensor: torch.Tensor) -> float:
            return float((tensor.ravel() - ours).abs().max()) if tensor.numel() == len(ours) else math.inf

        tensors = [leaf for _, leaf in leaves(self._model(our_pixels)) if isinstance(leaf, torch.Tensor)]
        logits = min(tensors, key=distance)
        return logits, heads.plain_scores(self.subject, logits)
