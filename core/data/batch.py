"""What a model is called with, and the readers that make that of a split."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import numpy as np
import torch
from torch.nn import functional

from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.workers import count_workers, in_workers

IMAGES, IDS, MASK, TYPES = "images", "input_ids", "attention_mask", "token_type_ids"
PROMPT = "prompt"
NO_TARGET = -1
_RUN, _RUNS_IN_A_POOL = 32, 16


@dataclass(frozen=True)
class Inputs:
    """The arguments of `model(*inputs)`, under their names in the ONNX file. Texts are padded on the right."""

    tensors: dict[str, torch.Tensor]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.tensors.values())

    def __getitem__(self, samples: slice) -> "Inputs":
        """Some of the samples, without the padding that only the others needed."""
        length = None if self.mask is None else int(self.tensors[MASK][samples].sum(1).max())
        return self.changed(lambda tensor: tensor[samples, :length] if tensor.ndim > 1 else tensor[samples])

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return replace(self, tensors={name: change(tensor) for name, tensor in self.tensors.items()})

    @property
    def samples(self) -> int:
        return len(next(iter(self)))

    @property
    def device(self) -> torch.device:
        return next(iter(self)).device

    @property
    def mask(self) -> torch.Tensor | None:
        """True for the tokens that are not padding. Images have none."""
        return self.tensors[MASK].bool() if MASK in self.tensors else None

    @property
    def masks(self) -> list[torch.Tensor]:
        """One for each stream of tokens. An encoder-decoder may have two."""
        return [] if self.mask is None else [self.mask]

    def mask_of(self, activation: torch.Tensor) -> torch.Tensor | None:
        """Gives the mask of the stream in which this activation lies."""
        return self.mask

    def to(self, device: torch.device | str) -> "Inputs":
        return self.changed(lambda tensor: tensor.to(device))

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().contiguous().numpy() for name, tensor in self.tensors.items()}

    def each(self) -> Iterator["Inputs"]:
        return (self[index : index + 1] for index in range(self.samples))

    def real(self, activation: torch.Tensor) -> torch.Tensor:
        """An activation without its padding: that of tokens becomes (token, channel)."""
        mask = self.mask_of(activation)
        return activation[mask] if mask is not None and activation.shape[:-1] == mask.shape else activation

    def predicting(self, activation: torch.Tensor) -> torch.Tensor:
        """Lists the predictions: one for each sample, or for each token that follows another."""
        if self.mask is None or activation.ndim == 2:
            # A lone logit z stands for two classes: its sigmoid is the softmax of (0, z).
            return functional.pad(activation, (1, 0)) if activation.shape[1] == 1 else activation
        return activation[functional.pad(self.mask[:, 1:], (0, 1)).to(activation.device)]


class Entry(NamedTuple):
    """One input of a split with its right answer, for a metric that needs more than a class.

    A sample may give several entries, such as the windows of a long text.
    """

    number: int  # This is its place in its split.
    group: int  # The same for all entries of a sample.
    sample: Sample
    detail: Any = None


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    labels: torch.Tensor | None  # The output of each sample, or each next token.
    indices: list[int] = field(default_factory=list)  # A training batch knows the places of its samples in their split.
    truth: list[Entry] = field(default_factory=list)  # Some tasks give this in place of labels.

    def __len__(self) -> int:
        return self.inputs.samples

    @property
    def targets(self) -> Any:
        """The right answer to each prediction, the `truth`, or None."""
        if self.labels is None or self.labels.ndim == 1:
            return self.truth or self.labels
        return self.labels[self.labels != NO_TARGET]

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        inputs = self.inputs.changed(change)
        return replace(self, inputs=inputs, labels=None if self.labels is None else change(self.labels))

    def pin_memory(self) -> "Batch":
        """PyTorch's loader calls this, in a thread of its own."""
        return self.changed(torch.Tensor.pin_memory)

    def split(self, parts: int) -> list["Batch"]:
        parts = min(parts, len(self))  # A batch of made-up passages may have only one.
        if parts == 1:
            return [self]
        ranges = (slice(len(self) * part // parts, len(self) * (part + 1) // parts) for part in range(parts))
        return [
            Batch(self.inputs[x], None if self.labels is None else self.labels[x], self.indices[x], self.truth[x])
            for x in ranges
        ]


class Order(NamedTuple):
    """A batch that is to be read. It is small, as it travels to a worker."""

    indices: list[int]
    seeds: list[tuple[int, ...]] | None = None  # With one for each, the samples are augmented.


class Reader(ABC):
    scored_together = 32
    in_any_order = True  # Whether scoring may arrange the samples.
    sample_bytes = 0  # Of what `read` gives, in a reader whose `read` can run in a worker.

    def __init__(self, split: Split, labels: list[str] | None, device: torch.device) -> None:
        """If `labels` is None, batches have a `truth` in their place."""
        self.split, self.device = split, device
        self._output_of = None if labels is None else {label: output for output, label in enumerate(labels)}

    def __len__(self) -> int:
        return len(self.split.samples)

    @abstractmethod
    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        """With a generator for each, the samples are augmented."""

    def read(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        """The first half of `collate`. In a worker, it must leave the device alone."""
        return self.collate(indices, draws)

    def deliver(self, batch: Batch) -> Batch:
        """The second half."""
        return batch

    def count_workers(self, device: str | None = None) -> int:
        """`device` is the kind that computes on the batches, if that is not the one that they are delivered to."""
        return count_workers(self.split.workers, device or self.device.type) if self.sample_bytes else 0

    def read_ahead(self, orders: Iterable[Order], size: int, workers: int) -> Generator[Batch, None, None]:
        """Batches of up to `size` samples, still to be delivered. Closing the generator ends the workers."""
        return in_workers(self._fill, orders, workers, size * self.sample_bytes, pin=self.device.type == "cuda")

    def _fill(self, order: Order) -> Batch:
        return self.read(order.indices, [np.random.default_rng(seed) for seed in order.seeds or ()] or None)

    def check(self) -> None:  # noqa: B027  Images are checked when they are indexed.
        """Show now what would go wrong with this model's preprocessing."""

    def lengths(self) -> list[int]:
        """Gives the number of tokens in some of the texts."""
        return []

    def mean_length(self) -> float | None:
        """Gives the mean number of tokens in a sample."""
        return None

    def heaviest(self, batch: Batch) -> Batch:
        """The batch of this size that takes the most memory."""
        return batch

    def shuffled(self, rng: np.random.Generator) -> list[int]:
        return rng.permutation(len(self)).tolist()

    def in_runs(self, order: list[int], rng: np.random.Generator) -> list[int]:
        """Texts come in runs of like length. Mixed at random, most of a batch would be padding."""
        runs = []
        for start in range(0, len(order), _RUN * _RUNS_IN_A_POOL):
            pool = self.arranged(order[start : start + _RUN * _RUNS_IN_A_POOL])
            runs += [pool[first : first + _RUN] for first in rng.permutation(range(0, len(pool), _RUN))]
        return [index for run in runs for index in run]

    def arranged(self, indices: list[int]) -> list[int]:
        """The order in which these samples batch best."""
        return indices

    def spread(self, most: int | None) -> list[int]:
        return np.linspace(0, len(self) - 1, min(len(self), most or len(self))).round().astype(int).tolist()

    def dealt(self, indices: list[int], parts: int) -> list[list[int]]:
        """Into parts that each hold whole samples, and are spread as these are."""
        return [indices[part::parts] for part in range(parts)]

    def grouped(self, indices: list[int]) -> list[list[int]]:
        indices, size = self.arranged(indices) if self.in_any_order else indices, self.scored_together
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def batches(self, most: int | None = None, device: str | None = None) -> "Batches":
        """For scoring on `device`: all samples, or `most` that are spread evenly over the split."""
        return Batches(self, self.grouped(self.spread(most)), self.count_workers(device))

    def answered(self, inputs: Inputs, indices: Sequence[int]) -> Batch:
        if self._output_of is None:
            return Batch(inputs, None, truth=list(map(self.entry, indices)))
        names = (self.split.samples[index].label for index in indices)
        outputs = [self._output_of[name] for name in names if name is not None]
        return Batch(inputs, torch.tensor(outputs, device=inputs.device) if outputs else None)

    def entry(self, index: int) -> Entry:
        return Entry(index, index, self.split.samples[index])


class Batches:
    """Can be gone through many times, and keeps what was read for that, up to `kept_bytes`.

    A pass's workers end with it. Leaving a `with` block ends those of the passes that an error has cut short.
    """

    def __init__(self, reader: Reader, groups: list[list[int]], workers: int = 0, kept_bytes: int = 0) -> None:
        self.reader, self.groups, self.workers = reader, groups, workers
        self._room = kept_bytes // (reader.sample_bytes * reader.scored_together) if reader.sample_bytes else 0
        self._kept: list[Batch] = []
        self._passes: WeakSet[Generator[Batch, None, None]] = WeakSet()

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[Batch]:
        self._passes.add(batches := self._go_through())
        return batches

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for batches in list(self._passes):
            batches.close()

    def _go_through(self) -> Generator[Batch, None, None]:
        reader, kept = self.reader, self._kept.copy()
        yield from map(reader.deliver, kept)
        orders = [Order(group) for group in self.groups[len(kept) :]]
        with closing(reader.read_ahead(orders, reader.scored_together, min(self.workers, len(orders)))) as batches:
            for number, batch in enumerate(batches, len(kept)):
                if number == len(self._kept) < self._room:
                    self._kept.append(batch.changed(torch.clone))  # Out of the scarce shared or pinned memory.
                yield reader.deliver(batch)
