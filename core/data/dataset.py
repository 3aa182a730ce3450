"""Which samples a run uses. These records hold texts, but of images only the names."""

from typing import Any, NamedTuple

from pydantic import Field, JsonValue, field_serializer

from slimgate.core.base.clock import Clock
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Augmentation
from slimgate.core.config.section import Auto


class Sample(NamedTuple):
    name: str
    label: str | None
    texts: tuple[str, ...] = ()  # One text, a pair, or a query and its passages.
    scores: tuple[float, ...] = ()  # A pair's similarity, or the relevance of each passage or of each of `relevant`.
    role: str = ""  # Retrieval tells queries from documents by this.
    relevant: tuple[str, ...] = ()  # The names of a query's documents.
    truth: tuple[str, ...] = ()  # Each word's tag, the right answers, its labels, its boxes or its mask.

    @property
    def is_judged(self) -> bool:
        return self.label is not None or bool(self.scores or self.truth)


class Split(Record):
    root: str
    samples: list[Sample]
    most_scored: int | None = None  # This limits a language model's windows.
    workers: int | Auto = "auto"
    args: dict[str, JsonValue] = Field(default={}, exclude_if=lambda args: not args)  # Of a root that is code.
    files: list[str] = []  # That it was read from, inside the root.
    columns: dict[str, str] = {}  # The role of each.
    # Of boxes and masks, the name of each class by its number in the files.
    classes: dict[int, str] = Field(default={}, exclude_if=lambda classes: not classes)
    fingerprints: list[str] = []  # Each sample has the fingerprints of its parts, with spaces between them.
    # Covers the samples and their bytes, but not where the root lies or how many workers read it.
    digest: str

    @field_serializer("samples")
    def _without_unused_fields(self, samples: list[Sample]) -> list[tuple[Any, ...]]:
        return [tuple(sample) if any(sample[3:]) else sample[:3] for sample in samples]

    @property
    def has_truth(self) -> bool:
        return any(sample.is_judged for sample in self.samples)


class TrainingData(Record):
    """What may shape the model, and how it is fed. `train` is learnt from; `holdout` picks among candidates."""

    train: Split
    holdout: Split
    augment: Augmentation
    seed: int
    device: str  # With `auto`, each stage takes what its own machine has.
    effort: float = 1.0
    mixed_precision: str = "auto"  # Of the passes outside the training loops, which each have their own.
    unlike_text: bool = False  # Whether a text model also sees made-up text that is unlike the training text.
    # Whether an instruct model also sees chats that the teacher writes itself.
    teacher_chats: bool = Field(default=False, exclude_if=lambda is_set: not is_set)
    clock: Clock | None = None
    # Where training goes on from a champion's weights, the fingerprints of the samples that shaped those, in hex.
    seen_before: str = Field(default="", exclude_if=lambda seen: not seen)
    # Only a lower precision and smaller images are tried, as the teacher is an ONNX file or the time budget is short.
    shortcuts_only: bool = Field(default=False, exclude_if=lambda is_set: not is_set)

    @property
    def classes(self) -> list[str]:
        return sorted({sample.label for sample in self.train.samples if sample.label is not None})

    @property
    def digest(self) -> str:
        """The clock is left out, so that runs with any time budget, or none, share what they have measured."""
        settings = self.model_copy(update={"clock": None}).model_dump_json(exclude={"train", "holdout"})
        return hash_parts([self.train.digest, self.holdout.digest, settings])
