"""Batches on the training device. A batch is a pure function of the seed, its purpose and its number."""

import functools
import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from slimgate.core.base.hardware import pick_device
from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import IMAGES, Batch, Batches, Inputs, Reader
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.data.sources import MOST_HELD_OUT
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.effort import Effort

_LEAST_HELD_OUT = 96


def open_reader(
    split: Split, spec: ModelSpec, device: torch.device, augment: Augmentation | None = None, *, reread: bool = False
) -> Reader:
    return spec.task.reader(split, spec, device, augment or Augmentation(), reread)


class Feed:
    def __init__(self, data: TrainingData, teacher: Bundle) -> None:
        self.data, self.seed, self.device = data, data.seed, pick_device(data.device)
        self._train = train = open_reader(data.train, teacher.spec, self.device, data.augment, reread=True)
        self.size = len(self._train)
        self.effort = Effort.of_training(teacher, self.device.type, self._train.mean_length(), data.effort)
        self._spec, self.task, self.mixed_precision = teacher.spec, teacher.spec.task, data.mixed_precision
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

    def mixed_batch(self, purpose: str, number: int, size: int) -> Batch:
        """Mixup: each image takes in some of its neighbour. It stays the larger part, and keeps its label."""
        batch, stream = self.batch(purpose, number, size), (self.seed, zlib.crc32(purpose.encode()), 2)
        images, neighbours = batch.inputs.tensors[IMAGES], [min(index ^ 1, size - 1) for index in range(size)]
        shares = [np.random.default_rng((*stream, number * size + index)).uniform(0, 0.5) for index in range(size)]
        mixed = images.lerp(images[neighbours], images.new_tensor(shares)[:, None, None, None])
        return replace(batch, inputs=Inputs({IMAGES: mixed}))

    def heaviest_batch(self, size: int) -> Batch:
        return self._train.heaviest(self.batch("trial", 0, size))

    def inputs(self, purpose: str, count: int, size: int | None = None) -> Iterator[Inputs]:
        """The first `count` samples of a stream, in batches."""
        size = size or self.effort.batch_size
        for number, start in enumerate(range(0, count, size)):
            yield self.batch(purpose, number, size).inputs[: count - start]
