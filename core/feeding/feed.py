"""Batches on the training device. A batch is a pure function of the seed, its purpose and its number."""

import functools
import itertools
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from slimgate.core.base.hardware import pick_device
from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import IMAGES, Batch, Batches, Inputs, Order, Reader
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.data.hard_views import mixup, zoom_out
from slimgate.core.data.sources import MOST_HELD_OUT
from slimgate.core.data.tokens import TextReader, Tokenization, WindowReader
from slimgate.core.feeding.effort import Effort
from slimgate.core.feeding.teacher_chats import training_chats
from slimgate.core.feeding.unlike_text import UnlikeText
from slimgate.core.models.bundle import Bundle, ModelSpec

_LEAST_HELD_OUT = 96
_HELD_OUT_BYTES = 384 * 2**20
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples lie evenly, and fall into step with no other cycle.
_PIECE = 16  # Each worker in turn reads so many samples of a single large batch.


def open_reader(
    split: Split, spec: ModelSpec, device: torch.device, augment: Augmentation | None = None, *, reread: bool = False
) -> Reader:
    return spec.task.reader(split, spec, device, augment or Augmentation(), reread)


def _for_training(spec: ModelSpec) -> ModelSpec:
    if not isinstance(spec.preprocessing, Tokenization):
        return spec
    return spec.model_copy(update={"preprocessing": spec.preprocessing.for_training()})


class Feed:
    def __init__(
        self, data: TrainingData, teacher: Bundle, *, reread: bool = True, labelled_only: bool = False
    ) -> None:
        """Unless they must be `labelled_only`, a text model also gets made-up text, or the teacher's chats."""
        self.data, self.seed, self.device = data, data.seed, pick_device(data.device)
        spec = _for_training(teacher.spec)
        self._train = train = spec.task.teacher_reader(data.train, teacher, spec, self.device, data.augment, reread)
        self.size, self.workers = len(train), train.count_workers()
        self.effort = Effort.of_training(teacher, self.device.type, self._train.mean_length(), data.effort)
        self._spec, self.task, self.mixed_precision = teacher.spec, teacher.spec.task, data.mixed_precision
        # Not through `self`: that cycle would keep a finished stage's decoded images until the collector runs.
        self._epoch = functools.lru_cache(maxsize=2)(lambda *seed: train.shuffled(np.random.default_rng(seed)))
        self.unlike_share = self.task.unlike_share if data.unlike_text and not labelled_only else 0.0
        self._teacher = teacher
        if data.teacher_chats and not labelled_only and isinstance(train, WindowReader):
            train.mixed_in = functools.cache(functools.partial(training_chats, teacher, self.device, self.seed))
            if self.device.type == "cuda":  # Now, before a stage fills the card.
                train.mixed_in()

    @functools.cached_property
    def holdout(self) -> Batches:
        reader, turns = self._held_out
        groups = [group for turn in turns for group in turn]
        return Batches(reader, groups, reader.count_workers(), self.effort.space * _HELD_OUT_BYTES)

    @property
    def held_out_for_cpu(self) -> int:
        """How many of the first held-out batches a file on a CPU can afford. They are spread over the split too."""
        return len(self._held_out[1][0])

    @functools.cached_property
    def _held_out(self) -> tuple[Reader, list[list[list[int]]]]:
        most = max(self.effort.count("auto", MOST_HELD_OUT, _LEAST_HELD_OUT), _LEAST_HELD_OUT)
        reader = self.task.teacher_reader(
            self.data.holdout, self._teacher, self._spec, self.device, Augmentation(), False
        )
        chosen = reader.spread(min(most, self.task.most_held_out() or most))
        turns = max(1, len(chosen) // max(most // self.effort.plenty, _LEAST_HELD_OUT))
        return reader, [reader.grouped(part) for part in reader.dealt(chosen, turns)]

    def batch(self, purpose: str, number: int, size: int, most: int | None = None) -> Batch:
        """Batch `number` of an endless, augmented stream that is shuffled anew in each epoch, or its first `most`."""
        positions = range(number * size, (number + 1) * size)[:most]
        size = len(positions)
        step = _PIECE if self.workers and size > 2 * _PIECE else size
        orders = [self._order(purpose, positions[start : start + step]) for start in range(0, size, step)]
        if len(orders) == 1:
            (batch,) = self._train.read_ahead(orders, size, workers=0)
        else:
            batch = _joined(self._train.read_ahead(orders, step, min(self.workers, len(orders))))
        return replace(self._train.deliver(batch), indices=[index for order in orders for index in order.indices])

    def read(self, purpose: str, numbers: range, size: int) -> Generator[Batch, None, None]:
        """What the workers make of these batches, before it goes to the device."""
        orders = (self._order(purpose, range(number * size, (number + 1) * size)) for number in numbers)
        sent, awaited = itertools.tee(orders)
        with closing(self._train.read_ahead(sent, size, min(self.workers, len(numbers)))) as batches:
            for batch, order in zip(batches, awaited, strict=True):
                yield replace(batch, indices=order.indices)

    def batches(self, purpose: str, numbers: range, size: int, mixed: bool = False) -> Generator[Batch, None, None]:
        """Yields what `batch` would give, and reads ahead. Close the generator, and its workers end."""
        with closing(self.read(purpose, numbers, size)) as batches:
            for number, batch in zip(numbers, map(self._train.deliver, batches), strict=True):
                if (number * _GOLDEN_RATIO) % 1 >= 1 - self.unlike_share:
                    yield Batch(self.unlike_inputs(purpose, number, size), None)
                else:
                    yield self._mix(batch, purpose, number) if mixed else batch

    def unlike_inputs(self, purpose: str, number: int, size: int) -> Inputs:
        """Made-up text, with as many tokens as `size` training texts have."""
        rng = np.random.default_rng((self.seed, zlib.crc32(purpose.encode()), 3, number))
        return self._unlike.batch(round(size * self.effort.length), rng)

    @functools.cached_property
    def _unlike(self) -> UnlikeText:
        tokenization = self._spec.preprocessing
        encoder: Any = self._teacher.model.model
        assert isinstance(self._train, TextReader) and isinstance(tokenization, Tokenization)
        return UnlikeText(self._train, tokenization, encoder.get_input_embeddings().weight)

    def heaviest_batch(self, size: int) -> Batch:
        return self._train.heaviest(self.batch("trial", 0, size))

    def inputs(self, purpose: str, count: int, size: int | None = None) -> "Stream":
        """The first `count` samples of a stream, in batches."""
        return Stream(self, purpose, count, size or self.effort.batch_size)

    def whole_inputs(self, purpose: str, count: int) -> "Stream":
        """The same, with the last batch filled up."""
        return self.inputs(purpose, count + -count % self.effort.batch_size)

    def _order(self, purpose: str, positions: range) -> Order:
        stream = self.seed, zlib.crc32(purpose.encode())
        indices = [self._epoch(*stream, 0, position // self.size)[position % self.size] for position in positions]
        return Order(indices, [(*stream, 1, position) for position in positions])

    def _mix(self, batch: Batch, purpose: str, number: int) -> Batch:
        """Every image is zoomed out, by anything from nothing to about a half, and then mixed with its neighbour."""
        size, stream = len(batch), (self.seed, zlib.crc32(purpose.encode()), 2)
        draws = np.array([np.random.default_rng((*stream, number * size + index)).random(4) for index in range(size)])
        images = mixup(zoom_out(batch.inputs.tensors[IMAGES], draws[:, 1:]), draws[:, 0])
        return replace(batch, inputs=Inputs({IMAGES: images}))


@dataclass(frozen=True)
class Stream:
    """An iterable of batches, which is not an iterator itself.

    Then only the loop over it holds the workers, and they end when an error leaves that.
    """

    feed: Feed
    purpose: str
    count: int
    size: int

    def __len__(self) -> int:
        return -(-self.count // self.size)

    def __iter__(self) -> Iterator[Inputs]:
        with closing(self.feed.batches(self.purpose, range(len(self)), self.size)) as batches:
            for number, batch in enumerate(batches):
                yield batch.inputs[: self.count - number * self.size]


def _joined(pieces: Iterable[Batch]) -> Batch:
    """Joins batches of images. Each piece leaves the shared memory as it arrives."""
    copies = [piece.changed(torch.clone) for piece in pieces]
    tensors = {name: torch.cat([x.inputs.tensors[name] for x in copies]) for name in copies[0].inputs.tensors}
    labels = [x.labels for x in copies if x.labels is not None]
    return Batch(Inputs(tensors), torch.cat(labels) if labels else None, truth=[row for x in copies for row in x.truth])
