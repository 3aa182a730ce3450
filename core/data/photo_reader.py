"""Whole photos as they are served, and the crops and mosaics of them that teacher and student see in training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.annotations.masks import read_mask
from slimgate.core.data.batch import IMAGES, NO_TARGET, Batch, Entry, Inputs, Reader
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.decoding import open_image
from slimgate.core.data.photo_rules import PhotoRules
from slimgate.core.serving.placement import Placement, on_canvas, resized

_MOSAICS, _LETTERBOXED = 0.35, 0.25  # Shares of the training views.
_ZOOM_POWER = 0.3  # With the usual `min_crop`, objects are from 0.7 to 1.4 times their served size.
_Region = tuple[int, int, int, int]  # The left, top, width and height of a part of the frame.


@dataclass(frozen=True)
class Scored:
    """What an entry needs to be scored. Masks are read only then, so that a split's entries take next to no memory."""

    placement: Placement
    reader: "PhotoReader"


class PhotoReader(Reader):
    """A scored entry's detail is a `Scored`. In training it is the class of each pixel, if there are masks."""

    scored_together = 1  # The outputs of one take megabytes.

    def __init__(
        self, split: Split, device: torch.device, rules: PhotoRules, augment: Augmentation, outputs: dict[str, int]
    ) -> None:
        """`outputs` has the model's output for each of the data's classes."""
        super().__init__(split, None, device)
        self._rules, self._augment, self.outputs = rules, augment, outputs
        self._has_masks = split.has_truth and rules.objects is None
        # A photo is held in floats, with room for a mask or a longer photo.
        self.sample_bytes = 8 * math.prod(rules.shape)

    def grouped(self, indices: list[int]) -> list[list[int]]:
        return [[index] for index in indices] if self._rules.size_varies else super().grouped(indices)

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        return self.deliver(self.read(indices, draws))

    def read(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        views = map(self._training_view, indices, draws) if draws else map(self._as_served, indices)
        canvases, details = zip(*views, strict=True)
        truth = [self.entry(index)._replace(detail=detail) for index, detail in zip(indices, details, strict=True)]
        return Batch(Inputs({IMAGES: torch.from_numpy(np.stack(canvases))}), None, truth=truth)

    def deliver(self, batch: Batch) -> Batch:
        """The reader joins the rows only here, or a worker would send a copy of the whole split with each."""
        truth = [
            x._replace(detail=Scored(x.detail, self)) if isinstance(x.detail, Placement) else x for x in batch.truth
        ]
        return Batch(batch.inputs.to(self.device), None, batch.indices, truth)

    def photo(self, sample: Sample) -> Image.Image:
        return open_image(self.split.root, sample.name, self._rules.bit_depth)

    def mask(self, sample: Sample, size: tuple[int, int], box: tuple[float, ...] | None = None) -> np.ndarray:
        """The right output for each pixel, or `NO_TARGET`. `box` is a part of the photo, in shares of its sides."""
        mask = Image.fromarray(read_mask(self.split.root, sample.truth[0]))
        region = np.multiply(box or (0, 0, 1, 1), mask.size * 2).tolist()
        outputs = np.full(2**16, NO_TARGET, np.int16)
        for value, name in self.split.classes.items():
            outputs[value] = self.outputs.get(name, NO_TARGET)
        return outputs[np.asarray(mask.resize(size, Image.Resampling.NEAREST, region))]

    def _as_served(self, index: int) -> tuple[np.ndarray, Placement]:
        photo = self.photo(self.split.samples[index])
        placement = self._rules.place(photo.size)
        return on_canvas(photo, placement, dict(self._rules)), placement

    def _training_view(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        """One photo fills the frame, or four share it."""
        rules, may_crop = self._rules, self._augment.min_crop < 1
        canvas = np.full(rules.shape, rules.padding or 0, np.float32)
        targets = np.full(rules.shape[1:], NO_TARGET, np.int16)
        is_mosaic = may_crop and rng.random() < _MOSAICS
        for number, region in enumerate(self._quarters(rng) if is_mosaic else [(0, 0, rules.width, rules.height)]):
            sample = self.split.samples[rng.integers(len(self)) if number else index]
            photo = self.photo(sample)
            served, box = rules.place(photo.size), (0.0, 0.0, 1.0, 1.0)
            if rules.resize == "letterbox" and not is_mosaic and (not may_crop or rng.random() < _LETTERBOXED):
                region = served.left, served.top, served.width, served.height
            elif may_crop:
                box = self._crop(served, region, rng)
            left, top, width, height = region
            rows, columns = slice(top, top + height), slice(left, left + width)
            pixels = tuple(np.multiply(box, photo.size * 2).tolist())
            canvas[:, rows, columns] = resized(photo, (width, height), dict(rules), pixels)
            if self._has_masks:
                targets[rows, columns] = self.mask(sample, (width, height), box)
        if self._augment.flip and rng.random() < 0.5:
            canvas, targets = canvas[..., ::-1], targets[..., ::-1]
        return canvas, targets.copy() if self._has_masks else None

    def _quarters(self, rng: np.random.Generator) -> list[_Region]:
        width, height = self._rules.width, self._rules.height
        x, y = (round(side * rng.uniform(0.3, 0.7)) for side in (width, height))
        return [(0, 0, x, y), (x, 0, width - x, y), (0, y, x, height - y), (x, y, width - x, height - y)]

    def _crop(self, served: Placement, region: _Region, rng: np.random.Generator) -> tuple[float, float, float, float]:
        """A part of the photo that fills the region, with its objects at about the size at which they are served."""
        zoom = self._augment.min_crop ** rng.uniform(-_ZOOM_POWER, _ZOOM_POWER)
        across, down = region[2] / (zoom * served.width), region[3] / (zoom * served.height)
        excess = max(1, across, down)
        across, down = across / excess, down / excess
        left, top = rng.uniform(0, 1 - across), rng.uniform(0, 1 - down)
        return left, top, min(1, left + across), min(1, top + down)


def scored(entry: Entry) -> Scored:
    assert isinstance(entry.detail, Scored)
    return entry.detail
