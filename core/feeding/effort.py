"""A model's work, and what `auto` stands for given that.

A heavy teacher gets fewer samples and steps, so that a run on a CPU stays affordable. On a GPU every teacher gets more.
The amounts follow from the model's arithmetic and never from a clock, so they are the same on every machine.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, ClassVar, TypeVar

import torch
from cachetools import LRUCache, cached
from torch import nn

from slimgate.core.config.loops import LoopConfig
from slimgate.core.config.recipe import Workload
from slimgate.core.config.section import Auto, Count
from slimgate.core.data.photo_rules import PhotoRules
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.graphs.module import macs_by_operator
from slimgate.core.models.memory_needs import TRAINING_BYTES, count_weights
from slimgate.core.structure.layers import Weighted, as_rows, is_grouped, on_outputs, weighted_layers
from slimgate.core.structure.sites import Site, Span

# The amount of work at full width, by the sites whose kept fractions scale it.
Amounts = dict[tuple[str, ...], float]
_Value = TypeVar("_Value", int, float)

USUAL_LENGTH = 128  # A text of so many tokens counts as one image.
_USUAL_SIDE = 224
_REQUEST_LENGTH = 3 * USUAL_LENGTH
_USUAL_BATCH, _LARGEST_BATCH = 16, 32
# Up to these, a sample or a timed call gets the usual amounts.
_TRAINED_MACS, _TIMED_MACS = 1.5e9, 4e9
_AFFORDABLE_WEIGHTS = 150e6  # A larger language model gets less text on a CPU.

_CARD_BYTES = 12e9  # This much of a 16 GB card is used. The rest is for CUDA itself, workspaces and fragments.
# These are the bytes for each value that a layer writes, in fp32. A pass for statistics also holds the gradients of
# them all.
_TRAINING_BYTES, _PASS_BYTES = 12, 24
_LARGEST_GPU_BATCH = 128
_EPOCHS, _ENOUGH_SAMPLES, _MOST_STEPS = 10, 500_000, 50_000


def affordable_share(language_model: Bundle, device: torch.device) -> float:
    """Gives the share of the usual text that the model is rounded on, and of the chats that it writes."""
    return 1.0 if device.type == "cuda" else min(1.0, _AFFORDABLE_WEIGHTS / count_weights(language_model.model))


def count_work(teacher: Bundle) -> dict[str, Amounts]:
    """Multiply-accumulates, weights, values read and written, and kernel launches, for one sample."""
    layers, structure, calls = weighted_layers(teacher.model), teacher.structure, _calls(teacher)
    consumers, producers = structure.by_layer("consumers"), structure.by_layer("producers")
    work: dict[str, Amounts] = defaultdict(lambda: defaultdict(float))
    whole: Amounts = {(): 1.0}
    for name, (windows, positions, _) in calls:
        weight = layers[name].weight
        inputs = _shares(consumers.get(name, []), weight.shape[1])
        outputs = _shares(producers.get(name, []), len(weight))
        block = [site.name for site in structure.sites if site.branch and site.branch.holds(name)]
        scaled = {"read": (inputs, whole), "written": (whole, outputs), "launches": (whole, whole)}
        for kind, amount in _work_of(layers[name], windows * positions).items():
            reading, writing = scaled.get(kind, (inputs, outputs))
            # Such a layer reads all of its weights for each token, so its arithmetic has another price.
            kind = "stepwise_macs" if kind == "macs" and name in structure.stepwise else kind
            for (read, read_share), (written, written_share) in product(reading.items(), writing.items()):
                work[kind][*read, *written, *block] += amount * read_share * written_share
    if unprunable := _macs_of_other_layers(teacher):
        work["macs"][()] += unprunable
    for site in structure.sites:
        if site.kind == "heads":
            windows, positions, _ = dict(calls)[site.consumers[0].layer]
            scaled_by = (site.name, site.block) if site.block else (site.name,)
            work["macs"][scaled_by] += 2 * windows * positions**2 * site.width * site.density
            work["scores"][scaled_by] += windows * positions**2 * site.size * site.density
    if (patches := structure.patches) and (form := teacher.spec.form).tokens:
        counts = [(form.image_size // patches.size if form.image_size else patches.side) ** 2, *form.tokens.values()]
        # A merge takes the cosines of all tokens, and adds those that go to those that stay.
        pairs = sum(before**2 + (before - after) * after for before, after in pairwise(counts) if 0 < after < before)
        work["macs"][tuple(x.name for x in structure.sites if x.name == "stream")] += pairs * patches.width
    return work


def _macs_of_other_layers(bundle: Bundle) -> int:
    """Counts the work of an ONNX graph, and of the convolutions that are never pruned."""
    if bundle.spec.architecture.is_graph:
        return sum(macs_by_operator(bundle.model, *bundle.example(1)).values())
    macs: list[int] = []

    def count(layer: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        macs.append((inputs[0] if layer.transposed else output).numel() * layer.weight[0].numel())

    layers = [
        x for x in bundle.model.modules() if isinstance(x, nn.modules.conv._ConvNd) and not isinstance(x, Weighted)
    ]
    with torch.no_grad(), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(count))
        if layers:
            bundle.model(*bundle.example(1))
    return sum(macs)


def work_by_layer(bundle: Bundle) -> dict[str, dict[str, int]]:
    layers = weighted_layers(bundle.model)
    return {name: _work_of(layers[name], windows * positions) for name, (windows, positions, _) in _calls(bundle)}


def _calls(bundle: Bundle) -> list[tuple[str, torch.Size]]:
    calls: list[tuple[str, torch.Size]] = []
    layers = weighted_layers(bundle.model)
    with torch.no_grad(), on_outputs(bundle.model, layers, lambda name, y: calls.append((name, as_rows(y).shape))):
        bundle.model(*bundle.example(1))
    return calls


def _work_of(layer: Weighted, positions: int) -> dict[str, int]:
    weight, grouped = layer.weight, is_grouped(layer)
    work = {"grouped_macs" if grouped else "macs": positions * weight.numel(), "weights": weight.numel()}
    read = {} if grouped else {"read": positions * weight[0].numel()}
    return work | read | {"written": positions * len(weight), "launches": 1}


def count_macs(work: dict[str, Amounts], fractions: Mapping[str, float]) -> int:
    return round(sum(total(work.get(kind, {}), fractions) for kind in ("macs", "grouped_macs", "stepwise_macs")))


def _shares(spans: list[tuple[Site, Span]], channels: int) -> Amounts:
    """How a layer's channels divide among sites. Those of no site are listed under none."""
    counts: dict[tuple[str, ...], int] = defaultdict(int)
    for site, span in spans:
        counts[site.name,] += site.size * site.unit_in(span)
    counts[()] = channels - sum(counts.values())
    return {sites: count / channels for sites, count in counts.items() if count}


def total(amounts: Amounts, fractions: Mapping[str, float]) -> float:
    return sum(amount * math.prod(fractions[site] for site in sites) for sites, amount in amounts.items())


def or_auto(setting: _Value | Auto, automatic: _Value) -> _Value:
    return automatic if isinstance(setting, str) else setting


@dataclass(frozen=True)
class Effort:
    share: float  # The teacher gets this share of the usual amounts.
    length: float = USUAL_LENGTH  # The mean number of tokens in a sample.
    factor: float = 1.0  # The recipe's `effort`.
    stretch: float = 1.0  # How many times the usual steps are affordable in fine-tuning.
    plenty: ClassVar[int] = 1  # How many times a CPU's samples it takes,
    space: ClassVar[int] = 1  # and how many times the fixed amounts of memory.

    @classmethod
    def of_training(cls, teacher: Bundle, device: str, length: float | None, factor: float) -> "Effort":
        """`length` is None for images."""
        if device == "cuda":
            return GpuEffort.of(teacher, length or USUAL_LENGTH, factor)
        rules = teacher.spec.preprocessing
        macs = _macs(teacher) * (length / rules.shape[0] if length else 1)
        if isinstance(rules, PhotoRules):  # A large photo counts as several images, though its parts are alike.
            length = USUAL_LENGTH * max(1.0, math.sqrt(rules.height * rules.width) / _USUAL_SIDE)
        task, affordable = teacher.spec.task, _TRAINED_MACS / macs
        stretch = max(task.least_stretch, min(task.most_stretch, affordable))
        return cls(task.cpu_share * min(1.0, affordable), length or USUAL_LENGTH, factor, stretch)

    @classmethod
    def of_timing(cls, teacher: Bundle, workload: Workload) -> "Effort":
        if teacher.spec.task.writes_text:  # A whole request may take seconds, and is long enough to be steady.
            return cls(0.0, length=_REQUEST_LENGTH)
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

    def covering_steps(self, usual: int, samples: int, batch_size: int) -> int:
        """For a loop that gains from seeing all of its `samples`, which a CPU can seldom afford."""
        return self.steps(max(usual, int(min(self.stretch * usual, _EPOCHS * samples / _USUAL_BATCH))))


@dataclass(frozen=True, kw_only=True)
class GpuEffort(Effort):
    """Sized for a 16 GB card whatever the real one, since a step may resume on another."""

    values: float  # That the layers write for the longest sample.
    room: float  # So many bytes are left for those values.
    plenty: ClassVar[int] = 4
    space: ClassVar[int] = 2

    @classmethod
    def of(cls, teacher: Bundle, length: float, factor: float) -> "GpuEffort":
        values, weights = _sizes(teacher)
        # A model whose state alone fills that card must be on a larger one.
        room = max(_CARD_BYTES - TRAINING_BYTES * weights, TRAINING_BYTES * weights / 4)
        return cls(cls.plenty * min(1.0, USUAL_LENGTH / length), length, factor, values=values, room=room)

    @property
    def batch_size(self) -> int:
        """Of the passes outside the loops, which cannot split a batch that does not fit."""
        return self._fitting(_PASS_BYTES, _LARGEST_BATCH)

    def batch_size_of(self, config: LoopConfig) -> int:
        return or_auto(config.batch_size, max(self._fitting(_TRAINING_BYTES, _LARGEST_GPU_BATCH), config.accumulation))

    def steps(self, usual: int) -> int:
        return math.ceil(self.factor * usual)

    def covering_steps(self, usual: int, samples: int, batch_size: int) -> int:
        """Several epochs of a small set, fewer of a larger one, and one of a large one."""
        seen = max(samples, min(_EPOCHS * samples, _ENOUGH_SAMPLES * self.share / self.plenty))
        return self.steps(max(usual, min(math.ceil(seen / batch_size), _MOST_STEPS)))

    def _fitting(self, value_bytes: int, most: int) -> int:
        return min(most, 2 ** max(0, math.floor(math.log2(self.room / value_bytes / self.values))))


@cached(LRUCache(4), key=lambda teacher: teacher.spec.model_dump_json())
def _sizes(teacher: Bundle) -> tuple[float, float]:
    """The values that are written for one sample, and the weights."""
    work, whole = count_work(teacher), teacher.structure.fractions({})
    return max(1, total(work["written"], whole) + total(work["scores"], whole)), total(work["weights"], whole)


@cached(LRUCache(4), key=lambda teacher: teacher.spec.model_dump_json())
def _macs(teacher: Bundle) -> int:
    return max(1, count_macs(count_work(teacher), teacher.structure.fractions({})))
