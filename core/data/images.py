"""From image files to the tensors that a model expects."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import IMAGES, Batch, Inputs, Reader
from slimgate.core.data.dataset import Split
from slimgate.core.data.decoded import DecodedImages
from slimgate.core.data.decoding import open_image
from slimgate.core.serving.pixels import crop_start, resize

_WIDEST_CROP = 4 / 3
_DECODED_BYTES = 384 * 2**20


class Preprocessing(Record):
    """Resize to `image_size / crop_pct`, crop the centre, scale to 0..1, then normalise."""

    size_key: ClassVar = "image_size"  # This key of the workload sets the size.
    files: ClassVar[dict[str, str]] = {}

    image_size: int
    crop_pct: float
    crop_mode: Literal["center", "squash"]
    interpolation: str
    mean: list[float]
    std: list[float]
    bit_depth: int = Field(default=16, exclude_if=lambda bits: bits == 16)  # The bits that 16-bit files really use.
    # Where an odd number of pixels is cropped away, timm and torchvision round the margin, and transformers floors it.
    crop_rounding: Literal["nearest", "down"] = Field(default="nearest", exclude_if=lambda way: way == "nearest")
    channel_order: Literal["rgb", "bgr"] = Field(default="rgb", exclude_if=lambda order: order == "rgb")

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.mean), self.image_size, self.image_size

    def resize(self, image: Image.Image) -> torch.Tensor:
        return transforms.pil_to_tensor(resize(image, dict(self)))

    def center_crop(self, pixels: torch.Tensor) -> torch.Tensor:
        top, left = (crop_start(length, dict(self)) for length in pixels.shape[-2:])
        return transforms.crop(pixels, top, left, self.image_size, self.image_size)

    def random_crop(self, pixels: torch.Tensor, min_area: float, rng: np.random.Generator) -> torch.Tensor:
        if min_area == 1:
            return self.center_crop(pixels)
        height, width = pixels.shape[1:]
        area = rng.uniform(min_area, 1) * height * width
        aspect = _WIDEST_CROP ** rng.uniform(-1, 1)
        rows = min(height, math.ceil(math.sqrt(area / aspect)))
        columns = min(width, math.ceil(math.sqrt(area * aspect)))
        top, left = int(rng.integers(height - rows + 1)), int(rng.integers(width - columns + 1))
        size = [self.image_size, self.image_size]
        return transforms.resized_crop(pixels, top, left, rows, columns, size, InterpolationMode.BICUBIC)

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        mean, std = (_by_channel(tuple(values), pixels.device) for values in (self.mean, self.std))
        return (pixels / 255).sub_(mean).div_(std)

    def example(self, batch_size: int, ragged: bool = False) -> Inputs:
        """Random pixels. Images are never ragged."""
        return Inputs({IMAGES: torch.randn(batch_size, *self.shape, generator=torch.Generator().manual_seed(0))})


@functools.lru_cache(maxsize=8)
def _by_channel(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Made once, since a copy from a list waits for all that a GPU has queued."""
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None, None]


class ImageReader(Reader):
    """If they are to be `reread`, keeps decoded images while they fit in a fixed amount of memory."""

    def __init__(
        self,
        split: Split,
        labels: list[str] | None,
        device: torch.device,
        preprocessing: Preprocessing,
        augment: Augmentation,
        reread: bool,
    ) -> None:
        super().__init__(split, labels, device)
        self._preprocessing, self._augment = preprocessing, augment
        self.sample_bytes = math.prod(preprocessing.shape)
        self._decoded = DecodedImages(len(self), _DECODED_BYTES) if reread else None

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        return self.deliver(self.read(indices, draws))

    def read(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        """Gives the pixels as bytes, which are a quarter as much to move."""
        images = map(self._pixels, indices)
        crops = map(self._random_crop, images, draws) if draws else map(self._preprocessing.center_crop, images)
        return self.answered(Inputs({IMAGES: torch.stack(list(crops))}), indices)

    def deliver(self, batch: Batch) -> Batch:
        batch = batch.changed(lambda tensor: tensor.to(self.device, non_blocking=True))
        pixels = self._preprocessing.normalise(batch.inputs.tensors[IMAGES])
        return replace(batch, inputs=Inputs({IMAGES: pixels.contiguous()}))

    def _pixels(self, index: int) -> torch.Tensor:
        if self._decoded and (pixels := self._decoded.get(index)) is not None:
            return pixels
        image = open_image(self.split.root, self.split.samples[index].name, self._preprocessing.bit_depth)
        pixels = self._preprocessing.resize(image)
        if self._decoded:
            self._decoded.offer(index, pixels)
        return pixels

    def _random_crop(self, pixels: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        crop = self._preprocessing.random_crop(pixels, self._augment.min_crop, rng)
        return crop.flip(-1) if self._augment.flip and rng.random() < 0.5 else crop
