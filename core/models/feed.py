"""Batches on the training device. A batch is a pure function of the seed, its purpose and its number."""

import functools
import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from slimgate.core.data.batch import Batch, Inputs
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.data.image_reader import ImageReader
from slimgate.core.data.images import Preprocessing
from slimgate.core.data.reader import Batches, Reader
from slimgate.core.data.sources import MOST_HELD_OUT
from slimgate.core.data.text_readers import TextReader, WindowReader
from slimgate.core.models.effort import Effort
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.base.hardware import pick_device
from slimgate.core.config.recipe import Augmentation

_LEAST_HELD_OUT = 96


def open_reader(
    split: Split, spec: ModelSpec, device: torch.device, augment: Augmentation | None = None, *, reread: bool = False
) -> Reader:
    if isinstance(spec.preprocessing, Preprocessing):
        return ImageReader(split, spec.labels, device, spec.preprocessing, augment or Augmentation(), reread)
    if spec.generates:
        return WindowReader(split, device, spec.preprocessing)
    return TextReader(split, spec.labels, device, spec.preprocessing)


class Feed:
    def __init__(self, data: TrainingData, teacher: Bundle) -> None:
        self.data, self.seed, self.device = data, data.seed, pick_device(data.device)
        self._train = train = open_reader(data.train, teacher.spec, self.device, data.augment, reread=True)
        self.size = len(self._train)
        self.effort = Effort.of_training(teacher, self.device.type, self._train.mean_length(), data.effort)
        self._spec, self.mixed_precision = teacher.spec, data.mixed_precision
        # Not through `self`: that cycle would keep a finished stage's decoded images until the collector runs.
        self._epoch = functools.lru_cache(maxsize=2)(lambda *seed: train.shuffled(np.random.default_rng(seed)))

    @functools.cached_property
    def holdout(self) -> Batches:
        most = self.effort.count("auto", MOST_HELD_OUT, _LEAST_HELD_OUT)
        return open_reader(self.data.holdout, self._spec, self.device, reread=True).batches(max(most, _LEAST_HELD_OUT))

    def batch(self, purpose: str, number: int, size: int) -> Batch:
        """Batch `number` of an endless, augmented stream that is shuffled anew in each epoch."""
        stream, positions = (self.seed, zlib.crc32(purpose.encode())), range(number * size, (number + 1) * size)
        indices = [self._epoch(*stream, 0, position // self.size)[position % self.size] for position in positions]
        batch = self._train.collate(indices, [np.random.default_rng((*stream, 1, position)) for position in positions])
        return replace(batch, indices=indices)

    def heaviest_batch(self, size: int) -> Batch:
        """For measuring memory: a classifier's texts are all of the greatest length."""
        batch = self.batch("trial", 0, size)
        longest = (
            self._spec.preprocessing.example(size).to(self.device) if isinstance(self._train, TextReader) else None
        )
        return replace(batch, inputs=longest or batch.inputs)

    def inputs(self, purpose: str, count: int, size: int | None = None) -> Iterator[Inputs]:
        """The first `count` samples of a stream, in batches."""
        size = size or self.effort.batch_size
        for number, start in enumerate(range(0, count, size)):
            yield self.batch(purpose, number, size).inputs[: count - start]
