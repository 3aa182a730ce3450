"""What a split offers, whichever kind its samples are."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from slimgate.core.data.batch import Batch
from slimgate.core.data.dataset import Split


class Reader(ABC):
    scored_together = 32

    def __init__(self, split: Split, labels: list[str], device: torch.device) -> None:
        self.split, self.device = split, device
        self._output_of = {label: output for output, label in enumerate(labels)}

    def __len__(self) -> int:
        return len(self.split.samples)

    @abstractmethod
    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        """With a generator for each, the samples are augmented."""

    def check(self) -> None:  # noqa: B027  Images are checked when they are indexed.
        """Show now what would go wrong with this model's preprocessing."""

    def mean_length(self) -> float | None:
        """In tokens."""
        return None

    def heaviest(self, batch: Batch) -> Batch:
        """The batch of this size that takes the most memory."""
        return batch

    def shuffled(self, rng: np.random.Generator) -> list[int]:
        return rng.permutation(len(self)).tolist()

    def arranged(self, indices: list[int]) -> list[int]:
        """The order in which these samples batch best."""
        return indices

    def spread(self, most: int | None) -> list[int]:
        return np.linspace(0, len(self) - 1, min(len(self), most or len(self))).round().astype(int).tolist()

    def batches(self, most: int | None = None) -> "Batches":
        """For scoring: all samples, or `most` that are spread evenly over the split."""
        indices, size = self.arranged(self.spread(most)), self.scored_together
        return Batches(self, [indices[start : start + size] for start in range(0, len(indices), size)])

    def labels(self, indices: Sequence[int]) -> torch.Tensor | None:
        names = (self.split.samples[index].label for index in indices)
        outputs = [self._output_of[name] for name in names if name is not None]
        return torch.tensor(outputs, device=self.device) if outputs else None


@dataclass(frozen=True)
class Batches:
    reader: Reader
    groups: list[list[int]]

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.reader.collate, self.groups)
