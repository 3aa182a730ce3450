"""What serves a model. The same one converts its file, is timed on it and gives the answers that are scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from slimgate.core.base.errors import needs_extra
from slimgate.core.base.plugins import RUNTIMES
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Precision, Workload

if TYPE_CHECKING:  # The process that measures a runtime's memory does not wait for PyTorch.
    from slimgate.core.data.batch import Inputs
    from slimgate.core.models.bundle import Bundle
    from slimgate.core.runtimes.quantize import PrecisionPlan
    from slimgate.core.tasks.plugin import Arrays


class Runner(Protocol):
    """A loaded model whose input already lies on its device. With one thread, it computes on the caller's."""

    def run(self) -> None: ...

    def synchronize(self) -> float | None:
        """Waits for the last call. Gives its seconds, if the device has a clock of its own."""


class Execution(Record):
    providers: dict[str, dict[str, str]]  # With every option as the session has it, defaults too.
    cpu_nodes: list[str]  # A GPU provider has left these to the CPU.


class Runtime(ABC):
    """A `model` has its file and its `precision`. It is a whole `Bundle` if the runtime `runs_module`."""

    runs_module = False
    extra = ""  # The one of slimgate's extras that installs it.

    @abstractmethod
    def precisions(self, device: str) -> tuple[Precision, ...]:
        """Lists the precisions that it has kernels for, from fp32 down."""

    def is_installed(self) -> bool:
        return True

    def check_installed(self) -> None:
        if not self.is_installed():
            with needs_extra(self.extra):
                raise ModuleNotFoundError(name=self.extra)

    def has_hardware_for(self, precision: Precision) -> bool:
        """Whether this machine has the instructions. It need not be the one that reads the recipe."""
        return True

    def export(self, exported: "Bundle", plan: "PrecisionPlan", calibration: "Iterable[Inputs]") -> "Bundle":
        """Converts the fp32 file into the one that ships."""
        from slimgate.core.runtimes.quantize import convert

        return convert(exported, plan, calibration)

    @abstractmethod
    def runner(self, model: Any, workload: Workload, example: "Arrays") -> Runner: ...

    def runners(self, model: Any, workload: Workload, examples: "list[Arrays]") -> list[Runner]:
        """Opens runners for requests of several shapes, which a server would give to one session."""
        return [self.runner(model, workload, example) for example in examples]

    @abstractmethod
    def predictor(self, model: Any, device: str, threads: int) -> "Callable[[Arrays], np.ndarray]":
        """Gives the model's outputs, joined, and without a cache."""

    def describe(self, model: Any, workload: Workload, example: "Arrays") -> Execution | None:
        return None


def find_runtime(name: str) -> Runtime:
    return RUNTIMES[name]
