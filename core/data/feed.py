"""Batches on the training device. A batch is a pure function of the seed, its purpose and its number."""

import functools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from slimgate.core.data.dataset import Sample, Split, TrainingData
from slimgate.core.data.images import Preprocessing, open_image
from slimgate.core.hardware import pick_device

_DECODED_BYTES = 384 * 2**20
_EVALUATION_BATCH = 32


@dataclass(frozen=True)
class Batch:
    inputs: torch.Tensor
    labels: torch.Tensor | None

    def __len__(self) -> int:
        return len(self.inputs)

    def split(self, parts: int) -> list["Batch"]:
        labels = [None] * parts if self.labels is None else self.labels.tensor_split(parts)
        return [Batch(*part) for part in zip(self.inputs.tensor_split(parts), labels, strict=True)]


class Reader:
    """Reads one split, and keeps decoded images while they fit in a fixed amount of memory."""

    def __init__(self, split: Split, preprocessing: Preprocessing, labels: list[str], device: torch.device) -> None:
        self.split = split
        self.preprocessing = preprocessing
        self._device = device
        self._output_of = {label: output for output, label in enumerate(labels)}
        self._decoded: dict[str, torch.Tensor] = {}
        self._room = _DECODED_BYTES

    def __len__(self) -> int:
        return -(-len(self.split.samples) // _EVALUATION_BATCH)

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, len(self.split.samples), _EVALUATION_BATCH):
            samples = self.split.samples[start : start + _EVALUATION_BATCH]
            yield self.collate(samples, [self.preprocessing.center_crop(self.pixels(s)) for s in samples])

    def pixels(self, sample: Sample) -> torch.Tensor:
        if sample.name in self._decoded:
            return self._decoded[sample.name]
        pixels = self.preprocessing.resize(open_image(self.split.root, sample.name))
        if pixels.numel() <= self._room:
            self._room -= pixels.numel()
            self._decoded[sample.name] = pixels
        return pixels

    def labels(self, samples: Sequence[Sample]) -> torch.Tensor | None:
        outputs = [self._output_of[label] for _, label in samples if label is not None]
        return torch.tensor(outputs, device=self._device) if outputs else None

    def collate(self, samples: Sequence[Sample], crops: list[torch.Tensor]) -> Batch:
        inputs = self.preprocessing.normalise(torch.stack(crops).to(self._device))
        return Batch(inputs.contiguous(), self.labels(samples))


class Feed:
    def __init__(self, data: TrainingData, preprocessing: Preprocessing, labels: list[str]) -> None:
        self.seed = data.seed
        self.device = pick_device(data.device)
        self.size = len(data.train.samples)
        self.holdout = Reader(data.holdout, preprocessing, labels, self.device)
        self.holdout_labels = self.holdout.labels(data.holdout.samples)
        self._train = Reader(data.train, preprocessing, labels, self.device)
        self._config = data.augment

    def batch(self, purpose: str, number: int, size: int) -> Batch:
        """Batch `number` of an endless, augmented stream that is shuffled anew in each epoch."""
        stream = (self.seed, zlib.crc32(purpose.encode()))
        samples, crops = [], []
        for position in range(number * size, (number + 1) * size):
            epoch, offset = divmod(position, self.size)
            sample = self._train.split.samples[_shuffled(self.size, (*stream, 0, epoch))[offset]]
            samples.append(sample)
            crops.append(self._augment(sample, np.random.default_rng((*stream, 1, position))))
        return self._train.collate(samples, crops)

    def inputs(self, purpose: str, count: int, size: int = 16) -> Iterator[torch.Tensor]:
        """The first `count` images of a stream, in batches."""
        for number, start in enumerate(range(0, count, size)):
            yield self.batch(purpose, number, size).inputs[: count - start]

    def _augment(self, sample: Sample, rng: np.random.Generator) -> torch.Tensor:
        crop = self._train.preprocessing.random_crop(self._train.pixels(sample), self._config.min_crop, rng)
        return crop.flip(-1) if self._config.flip and rng.random() < 0.5 else crop


@functools.lru_cache(maxsize=4)
def _shuffled(size: int, seed: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size)
