from collections.abc import Sequence

import numpy as np
import torch

from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import IMAGES, Batch, Inputs
from slimgate.core.data.dataset import Split
from slimgate.core.data.decoding import open_image
from slimgate.core.data.images import Preprocessing
from slimgate.core.data.reader import Reader

_DECODED_BYTES = 384 * 2**20


class ImageReader(Reader):
    """If they are to be `reread`, keeps decoded images while they fit in a fixed amount of memory."""

    def __init__(
        self,
        split: Split,
        labels: list[str],
        device: torch.device,
        preprocessing: Preprocessing,
        augment: Augmentation,
        reread: bool,
    ) -> None:
        super().__init__(split, labels, device)
        self._preprocessing, self._augment = preprocessing, augment
        self._decoded: dict[int, torch.Tensor] = {}
        # One block, which takes memory only as it fills. Apart, each image would pin eight times its size of heap.
        self._room = torch.empty(_DECODED_BYTES if reread else 0, dtype=torch.uint8)

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        images = map(self._pixels, indices)
        crops = map(self._random_crop, images, draws) if draws else map(self._preprocessing.center_crop, images)
        pixels = self._preprocessing.normalise(torch.stack(list(crops)).to(self.device))
        return Batch(Inputs({IMAGES: pixels.contiguous()}), self.labels(indices))

    def _pixels(self, index: int) -> torch.Tensor:
        if index in self._decoded:
            return self._decoded[index]
        pixels = self._preprocessing.resize(open_image(self.split.root, self.split.samples[index].name))
        if pixels.numel() <= len(self._room):
            self._decoded[index] = self._room.as_strided(pixels.shape, pixels.stride()).copy_(pixels)
            self._room = self._room[pixels.numel() :]
        return pixels

    def _random_crop(self, pixels: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        crop = self._preprocessing.random_crop(pixels, self._augment.min_crop, rng)
        return crop.flip(-1) if self._augment.flip and rng.random() < 0.5 else crop
