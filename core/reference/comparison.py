"""What the comparisons of all tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from slimgate.core.base.plugins import LLAMA_CPP
from slimgate.core.data.dataset import Split
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.source import TeacherSource
from slimgate.core.reference.differences import USUAL_TOLERANCE
from slimgate.core.reference.served_path import Trace, serve
from slimgate.core.runtimes.export import GGUF_TOLERANCE
from slimgate.core.serving.requests import Request

Item = TypeVar("Item")

# Merging an adapter into matrices that are held in bf16 rounds each sum to eight bits.
_MERGED_IN_BF16_TOLERANCE = 5e-2


@dataclass(frozen=True)
class Subject:
    """The teacher, with what the run has changed in it on purpose."""

    source: TeacherSource
    teacher: Bundle
    untaught: bool  # Whether it will be trained first, so that its head may be new.
    resized: bool  # Whether the recipe names the size of its input.
    runtime: str  # In which its file is run.

    @property
    def tolerance(self) -> float:
        if self.runtime == LLAMA_CPP:
            return _MERGED_IN_BF16_TOLERANCE if self.source.adapter else GGUF_TOLERANCE
        is_rounded = self.source.adapter and self.source.architecture.compact
        return _MERGED_IN_BF16_TOLERANCE if is_rounded else USUAL_TOLERANCE


class LibraryCheck(ABC):
    """slimgate answers all requests first, so that its session is closed before the library loads the model."""

    fewest_differences: ClassVar = 1  # So many samples must differ before the run stops.

    def __init__(self, subject: Subject) -> None:
        self.subject, self.source, self.teacher = subject, subject.source, subject.teacher

    @abstractmethod
    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        """A few raw samples as a client would send them, each after its name in the data."""

    def trace(self, split: Split) -> dict[str, Trace]:
        return serve(self.teacher, dict(self.requests(split)), self.subject.runtime)

    @abstractmethod
    def load_library(self) -> str:
        """Loads the teacher as its users do, and gives the name of the call that is compared."""

    @abstractmethod
    def compare(self, trace: Trace) -> None:
        """Gives the library the same request, and raises a `Difference` for the first place that differs."""


def by_size(items: Sequence[Item], size: Callable[[Item], float]) -> list[Item]:
    """The smallest, a middling one and the largest, which shows what is cut."""
    ordered = sorted(items, key=size)
    places = sorted({0, len(ordered) // 2, len(ordered) - 1}) if ordered else []
    return [ordered[place] for place in places]
