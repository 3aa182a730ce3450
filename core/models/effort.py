"""What `auto` stands for. A heavy teacher gets fewer samples and steps, so that a run on a CPU stays affordable.

The amounts follow from the model's arithmetic and never from a clock, so they are the same on every machine.
"""

import math
from dataclasses import dataclass
from typing import TypeVar

import psutil
from cachetools import LRUCache, cached
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import LoopConfig, Workload
from slimgate.core.config.section import Auto, Count
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.work import count_macs, count_work

_Value = TypeVar("_Value", int, float)

USUAL_LENGTH = 128  # A text of so many tokens counts as one image.
_USUAL_BATCH, _LARGEST_BATCH = 16, 32
# Up to these, a sample or a timed call gets the usual amounts.
_TRAINED_MACS, _TIMED_MACS = 1.5e9, 4e9
_COPIES, _ALWAYS_TRIED = 6, 2.1e9  # Teacher, student, their files and sessions. In bytes.


def or_auto(setting: _Value | Auto, automatic: _Value) -> _Value:
    return automatic if isinstance(setting, str) else setting


@dataclass(frozen=True)
class Effort:
    share: float  # Of the usual amounts.
    length: float = USUAL_LENGTH  # The mean number of tokens in a sample.
    factor: float = 1.0  # The recipe's `effort`.

    @classmethod
    def of_training(cls, teacher: Bundle, device: str, length: float | None, factor: float) -> "Effort":
        """`length` is None for images."""
        macs = _macs(teacher) * (length / teacher.spec.preprocessing.shape[0] if length else 1)
        return cls(1.0 if device == "cuda" else min(1.0, _TRAINED_MACS / macs), length or USUAL_LENGTH, factor)

    @classmethod
    def of_timing(cls, teacher: Bundle, workload: Workload) -> "Effort":
        return cls(1.0 if workload.device == "cuda" else min(1.0, _TIMED_MACS / _macs(teacher) / workload.batch_size))

    def count(self, setting: Count, usual: int, least: int) -> int:
        """`least` stands for a number of tokens, so it takes more texts when they are short."""
        return or_auto(setting, math.ceil(self.factor * max(self.share * usual, least * USUAL_LENGTH / self.length)))

    def verdict_pairs(self, setting: Count) -> int:
        return self.count(setting, usual=240, least=60)

    @property
    def batch_size(self) -> int:
        size = _USUAL_BATCH * USUAL_LENGTH / self.length * (1 if self.share >= 0.5 else 0.5)
        return min(_LARGEST_BATCH, 2 ** max(0, round(math.log2(size))))

    def batch_size_of(self, config: LoopConfig) -> int:
        return or_auto(config.batch_size, max(self.batch_size, config.accumulation))

    def steps(self, usual: int) -> int:
        return math.ceil(self.factor * self.share * usual * _USUAL_BATCH / self.batch_size)


@cached(LRUCache(4), key=lambda teacher: teacher.spec.model_dump_json())
def _macs(teacher: Bundle) -> int:
    return count_macs(count_work(teacher), teacher.structure.fractions({}))


def check_size(model: nn.Module) -> None:
    size, memory = 4 * sum(tensor.numel() for tensor in model.state_dict().values()), psutil.virtual_memory().total
    if size > max(_ALWAYS_TRIED, memory / _COPIES):
        raise InputError(
            f"This model takes {size / 1e9:.1f} GB in fp32. A run holds it at least {_COPIES} times, "
            f"and this machine has {memory / 1e9:.0f} GB."
        )
