"""From image files to the tensors that a model expects."""

import math
from typing import ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from slimgate.core.base.record import Record
from slimgate.core.data.batch import IMAGES, Inputs

_WIDEST_CROP = 4 / 3


class Preprocessing(Record):
    """Resize to `image_size / crop_pct`, crop the centre, scale to 0..1, then normalise."""

    size_key: ClassVar = "image_size"  # Of the workload.
    files: ClassVar[dict[str, str]] = {}

    image_size: int
    crop_pct: float
    crop_mode: Literal["center", "squash"]
    interpolation: str
    mean: list[float]
    std: list[float]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.mean), self.image_size, self.image_size

    def resize(self, image: Image.Image) -> torch.Tensor:
        side = math.floor(self.image_size / self.crop_pct)
        resized = transforms.resize(
            image.convert("L" if len(self.mean) == 1 else "RGB"),
            [side, side] if self.crop_mode == "squash" else [side],
            InterpolationMode(self.interpolation),
        )
        return transforms.pil_to_tensor(resized)

    def center_crop(self, pixels: torch.Tensor) -> torch.Tensor:
        return transforms.center_crop(pixels, [self.image_size, self.image_size])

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
        return transforms.normalize(pixels / 255, self.mean, self.std)

    def example(self, batch_size: int, ragged: bool = False) -> Inputs:
        """Random pixels. Images are never ragged."""
        return Inputs({IMAGES: torch.randn(batch_size, *self.shape, generator=torch.Generator().manual_seed(0))})
