"""What a model is called with, and the readers that make that of a split."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional

from slimgate.core.data.dataset import Split

IMAGES, IDS, MASK, TYPES = "images", "input_ids", "attention_mask", "token_type_ids"
NO_TARGET = -1


@dataclass(frozen=True)
class Inputs:
    """The arguments of `model(*inputs)`, under their names in the ONNX file. Texts are padded on the right."""

    tensors: dict[str, torch.Tensor]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.tensors.values())

    def __getitem__(self, samples: slice) -> "Inputs":
        """Some of the samples, without the padding that only the others needed."""
        length = None if self.mask is None else int(self.mask[samples].sum(1).max())
        return Inputs({name: tensor[samples, :length] for name, tensor in self.tensors.items()})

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

    def to(self, device: torch.device | str) -> "Inputs":
        return Inputs({name: tensor.to(device) for name, tensor in self.tensors.items()})

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().contiguous().numpy() for name, tensor in self.tensors.items()}

    def each(self) -> Iterator["Inputs"]:
        return (self[index : index + 1] for index in range(self.samples))

    def real(self, activation: torch.Tensor) -> torch.Tensor:
        """An activation without its padding: that of tokens becomes (token, channel)."""
        return activation[self.mask] if self.mask is not None and activation.ndim == 3 else activation

    def predicting(self, activation: torch.Tensor) -> torch.Tensor:
        """One row for each prediction: of a sample's class, or of each token that follows another."""
        if self.mask is None or activation.ndim == 2:
            # A lone logit z stands for two classes: its sigmoid is the softmax of (0, z).
            return functional.pad(activation, (1, 0)) if activation.shape[1] == 1 else activation
        return activation[functional.pad(self.mask[:, 1:], (0, 1)).to(activation.device)]


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    labels: torch.Tensor | None  # The output of each sample or, for a language model, each next token.
    indices: list[int] = field(default_factory=list)  # Of a training batch's samples, in their split.

    def __len__(self) -> int:
        return self.inputs.samples

    @property
    def targets(self) -> torch.Tensor | None:
        """The right answer to each prediction."""
        return self.labels if self.labels is None or self.labels.ndim == 1 else self.labels[self.labels != NO_TARGET]

    def split(self, parts: int) -> list["Batch"]:
        if parts == 1:
            return [self]
        ranges = (slice(len(self) * part // parts, len(self) * (part + 1) // parts) for part in range(parts))
        return [
            Batch(self.inputs[part], None if self.labels is None else self.labels[part], self.indices[part])
            for part in ranges
        ]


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
