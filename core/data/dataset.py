"""Which images a run uses. These records list files; they hold no pixels."""

from typing import NamedTuple

from slimgate.core.hashing import hash_parts
from slimgate.core.recipe import Augmentation
from slimgate.core.record import Record


class Sample(NamedTuple):
    name: str
    label: str | None


class Split(Record):
    root: str
    samples: list[Sample]
    # Covers the names, labels and bytes of the samples, but not where the root lies.
    digest: str


class TrainingData(Record):
    """What may shape the model, and how it is fed. `train` is learnt from; `holdout` picks among candidates."""

    train: Split
    holdout: Split
    augment: Augmentation
    seed: int
    device: str

    @property
    def classes(self) -> list[str]:
        return sorted({label for _, label in self.train.samples if label is not None})

    @property
    def digest(self) -> str:
        return hash_parts([self.train.digest, self.holdout.digest, self.model_dump_json(exclude={"train", "holdout"})])
