"""A module of the user's own, on samples that their code gives. A prediction is a sample's outputs, flattened."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.base.imports import names_code, resolve
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import Augmentation, DataConfig
from slimgate.core.data.batch import Entry, Inputs, Reader
from slimgate.core.data.classes import ModelLabels
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split, TrainingData
from slimgate.core.data.own_data import ItemReader, list_items, read_batch, read_items
from slimgate.core.data.signature import ChannelScales, Signature, name_inputs
from slimgate.core.data.sources import Contents
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.scores import AGREEMENT
from slimgate.core.models.source import TeacherSource
from slimgate.core.models.weights import load_weights
from slimgate.core.structure.adapter import Adapter, leaves, mapped
from slimgate.core.structure.graph.recorder import Slot
from slimgate.core.structure.plain import is_lazy
from slimgate.core.tasks import channels, own
from slimgate.core.tasks.choice import kl_by_row
from slimgate.core.tasks.measured import EXPLAINED, Measure, Measured, measure_spread, signs
from slimgate.core.tasks.own_scaling import find_scaling
from slimgate.core.tasks.plugin import TeacherOptions

_TRIED = 16  # Samples, which show the outputs' shapes and spread.
_SURVEYED = 64  # Samples, which show the scale of each channel,
_SURVEYED_VALUES = 2**24  # if their outputs have no more values than this.
_MEAN_EXPLAINED = f"mean {EXPLAINED}"
_TOLERANCE = 1e-4
_NUDGE = 0.1  # This is a share of a channel's spread.
_CHANGES = (
    "A second call of the model gives other outputs. It may draw random numbers, keep a state, "
    "or read a Conv1d's weight, kernel_size or padding in its forward, which slimgate cannot follow"
)


class _Kept(NamedTuple):
    prediction: Any
    # A classifier has its share of the teacher's choices. Others have each channel's squared error and deviation.
    likeness: float | np.ndarray


def _own_task(path: str | None) -> own.Task:
    found = resolve(path) if path else own.Task
    task = found() if isinstance(found, type) and issubclass(found, own.Task) else found
    if not isinstance(task, own.Task):
        raise InputError(f"model.task is {path}, which is no subclass of slimgate.core.Task.")
    return task


class AnyModule(Measured):
    keys = ("data.args", "finetune.label_loss")
    fewest, counted = "ten", "samples"
    feature_weight = 2.0
    has_usual_divergence = False  # It covers every output, such as a detector's boxes that are thrown away.

    @cached_property
    def _own(self) -> own.Task:
        """Imported only to train or to score, so that a bundle opens without it."""
        return _own_task(self.own_task)

    @property
    def _signature(self) -> Signature:
        assert isinstance(self.spec.preprocessing, Signature)
        return self.spec.preprocessing

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        raise InputError(
            f"To compress {repository} on a dataset of tensors, load it yourself: give `compress` the module, "
            "or name a function that returns it in model.id. See docs/python.md."
        )

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        raise InputError(f"A module of your own reads no files such as {path}. Name a dataset, as in data:Samples.")

    def list_source(self, config: DataConfig, labels: ModelLabels) -> tuple[str, list[list[Sample]]]:
        if not names_code(config.path):
            return super().list_source(config, labels)
        splits, self._contents = list_items(config)
        return config.path, splits

    def hash_samples(self, root: str, samples: list[Sample], max_damaged: float) -> Contents:
        return {sample: self._contents[sample] for sample in samples}

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return ItemReader(split, device, spec.preprocessing)

    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        raise InputError("Only its data shows what this module takes, so it needs a run.")

    def teacher_for(self, source: TeacherSource, data: TrainingData, options: TeacherOptions) -> tuple[Bundle, bool]:
        if options.train is True:
            raise InputError("train_teacher.enabled is not for a module of your own: give a trained one.")
        was_lazy = is_lazy(model := source.architecture.build())
        if source.weights:
            load_weights(model, source.architecture, [], source)
        names, by_name = name_inputs(model, read_items(data.train, [0])[0])
        architecture = source.architecture.model_copy(update={"keywords": names if by_name else []})
        batch = read_batch(data.train, names, _evenly_spaced(data.train, _TRIED))
        slots = {name: Slot.of(x[0]) for name, x in batch.inputs.tensors.items()}
        with _blaming(f"The model does not run on {', '.join(f'{x} of {slots[x]}' for x in slots)}"), _unfused():
            given = batch.inputs.changed(torch.clone)
            result = model.float()(**given.tensors) if by_name else model.float()(*given)
        outputs = _name_outputs(result, names, len(batch))
        in_order = iter(outputs)
        signature = Signature(
            inputs=slots,
            outputs={name: tuple(x.shape[1:]) for name, x in outputs.items()},
            nesting=mapped(result, lambda _: next(in_order)),
            classifies=_are_classes([entry.detail for entry in batch.targets], list(outputs.values())),
        )
        spread = list(map(measure_spread, outputs.values()))
        adapter = Adapter(model, names if by_name else []).eval()
        adapter.scaling = find_scaling(adapter, signature, _own_task(architecture.own_task).maps_back)
        architecture = architecture.model_copy(update={"scaling": adapter.scaling})
        with _blaming(_CHANGES):
            architecture = architecture.made_plain(adapter, signature.shape, data.seed)
        if was_lazy and not architecture.plain_on:
            architecture = architecture.model_copy(update={"plain_on": signature.shape})
        spec = ModelSpec(architecture=architecture, preprocessing=signature, labels=[], spread=spread)
        predictions = torch.cat([x.reshape(len(x), -1) for x in outputs.values()], 1)
        _check_unchanged(adapter, batch.inputs, predictions)
        if not signature.classifies:  # Logits share one unit.
            spec = spec.model_copy(update={"channels": _measure_channels(adapter, data.train, signature)})
        task = spec.task
        assert isinstance(task, AnyModule)
        task._try_own_code(predictions, batch.targets)
        return Bundle(adapter, spec), False

    def _try_own_code(self, predictions: torch.Tensor, truth: list[Entry]) -> None:
        """Its faults show now, and not after the search."""
        has_targets = truth[0].detail is not None
        if not has_targets and own.defines(self._own, "loss"):
            raise InputError("The loss needs targets, and the training samples have none.")
        if has_targets and not self._can_score:
            log.warning("The samples have targets, but there is no metric to score them with.")
        with _blaming("The divergence fails"):
            self.direction(predictions, 1.0, torch.Generator())
        if own.defines(self._own, "loss"):
            with _blaming("The loss fails"):
                self.label_loss(predictions.clone().requires_grad_(), truth).backward()
        with _blaming("The metric fails"):
            self.quality([(predictions, truth)], [])

    @property
    def _can_score(self) -> bool:
        return own.defines(self._own, "score") or self._signature.classifies

    def has_truth(self, split: Split) -> bool:
        return self._can_score and read_batch(split, list(self._signature.inputs), [0]).targets[0].detail is not None

    def learns_labels(self, data: TrainingData) -> bool:
        return own.defines(self._own, "loss")

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        student, teacher = student.float(), teacher.float()
        if own.defines(self._own, "divergence"):
            with torch.autocast(student.device.type, enabled=False):
                return self._own.divergence(self._nested(student), self._nested(teacher))
        if self._signature.classifies:
            return kl_by_row(self._logits(student), self._logits(teacher)).mean()
        return channels.total_error([channels.unexplained(*pair) for pair in self._errors(student, teacher)]) / 2

    def direction(self, predictions: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        """For each output, the gradient after a small random step, scaled to the Hessian's trace.

        This is exact for a squared error. Other divergences have their stiffest directions overrated.
        """
        predictions, found = predictions.detach().float(), []
        outputs = list(self._apart(predictions).values())
        parts = [output.reshape(len(predictions), -1) for output in outputs]
        for place, (part, output, scales) in enumerate(zip(parts, outputs, self._scales, strict=True)):
            spread = channels.units(output, scales).flatten()
            with torch.enable_grad():
                moves = signs(part, generator).requires_grad_()
                moved = torch.cat([*parts[:place], part + _NUDGE * spread * moves, *parts[place + 1 :]], 1)
                rise = self.divergence(moved, predictions, 1.0) - self.divergence(predictions, predictions, 1.0)
                (gradient,) = torch.autograd.grad(rise, moves)
            size = (2 * len(predictions) * rise.detach().abs()).sqrt() / (_NUDGE * spread)
            found.append(size * gradient / gradient.norm().clamp_min(1e-30))
        return torch.cat(found, 1)

    def label_loss(self, predictions: torch.Tensor, targets: Any, smoothing: float = 0.0) -> torch.Tensor:
        loss = self._own.loss
        if isinstance(loss, nn.Module):  # It may hold weights for the classes.
            loss = copy.deepcopy(loss).to(predictions.device)
        with torch.autocast(predictions.device.type, enabled=False):
            return loss(self._nested(predictions), self._targets(targets, predictions.device))

    def _targets(self, truth: list[Entry], device: torch.device | str) -> Any:
        def placed(x: Any) -> Any:
            return x.to(device, torch.float32 if x.is_floating_point() else None) if torch.is_tensor(x) else x

        return mapped(self._own.collate([entry.detail for entry in truth]), placed)

    def keep(self, predictions: torch.Tensor, teacher: torch.Tensor, truth: list[Entry]) -> list[_Kept]:
        if self._signature.classifies:
            choices = self._logits(predictions).argmax(-1)
            likeness = (choices == self._logits(teacher).argmax(-1)).reshape(len(predictions), -1).double().mean(1)
        else:
            # Its shape is (samples, 2, the channels of all outputs).
            likeness = torch.cat(
                [torch.stack(pair, 1) for pair in self._errors(predictions.float(), teacher.float())], 2
            )
        if own.defines(self._own, "score"):
            decoded = self._own.decode(self._nested(predictions))
        else:
            decoded = choices if self._signature.classifies else None
        return [_Kept(mapped(decoded, lambda x, n=n: x[n]), share) for n, share in enumerate(likeness.numpy())]

    def measures(self, kept: list[_Kept], truth: list[Entry]) -> list[Measure]:
        if not self._can_score or truth[0].detail is None:
            return []
        if not own.defines(self._own, "score"):
            targets = [torch.as_tensor(entry.detail).cpu() for entry in truth]
            known = [(x >= 0) & (x < self._logits_shape[0]) for x in targets]  # Others mark what is to be ignored.
            counts = [
                (int((x.prediction == y).sum()), int(z.sum())) for x, y, z in zip(kept, targets, known, strict=True)
            ]
            return [Measure.of_counts("accuracy", counts)]

        def score(numbers: np.ndarray) -> float:
            stacks = iter(default_collate([[x for _, x in leaves(kept[n].prediction)] for n in numbers]))
            decoded = mapped(kept[0].prediction, lambda _: next(stacks))
            return float(self._own.score(decoded, self._targets([truth[n] for n in numbers], "cpu")))

        return [Measure(self._own.metric, np.arange(len(kept)), score, factor=1)]

    def likeness(self, kept: list[_Kept], teacher: list[_Kept], truth: list[Entry]) -> Measure:
        """The explained variance is that of the worst channel, since a mean would hide the collapse of a few."""
        if self._signature.classifies:
            return Measure(AGREEMENT, np.array([x.likeness for x in kept]))
        return _explained(EXPLAINED, kept, torch.max)

    def beside_teacher(self, kept: list[_Kept], teacher: list[_Kept], truth: list[Entry]) -> list[Measure]:
        """The user's metric may not read every channel, so the worst one is shown beside it too."""
        if self._signature.classifies:
            return []
        found = [self.likeness(kept, teacher, truth)] if self.measures(kept, truth) else []
        if sum(len(scales.spreads) for scales in self._scales) > 1:
            found.append(_explained(_MEAN_EXPLAINED, kept, torch.mean))
        return found

    def for_callers(self, model: Any) -> nn.Module:
        (model := copy.deepcopy(model)).restore_convolutions()
        return model.model

    def traced(self, model: Any, inputs: Inputs, has_heads: bool) -> tuple[nn.Module, Inputs]:
        model.restore_convolutions()
        model.apart = list(self._signature.outputs.values())
        return model, inputs

    def axes(self, inputs: Inputs) -> dict[str, dict[int, str]]:
        return {name: {0: "batch"} for name in (*inputs.tensors, *self._signature.outputs)}

    def _apart(self, predictions: torch.Tensor) -> dict[str, torch.Tensor]:
        shapes = self._signature.outputs
        parts = predictions.split([math.prod(shape) for shape in shapes.values()], 1)
        return {name: part.reshape(len(predictions), *shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def _nested(self, predictions: torch.Tensor) -> Any:
        return mapped(self._signature.nesting, self._apart(predictions).__getitem__)

    @property
    def _logits_shape(self) -> tuple[int, ...]:
        return next(iter(self._signature.outputs.values()))

    def _logits(self, predictions: torch.Tensor) -> torch.Tensor:
        """Gives the logits with the classes last."""
        return predictions.reshape(len(predictions), *self._logits_shape).movedim(1, -1)

    @property
    def _scales(self) -> list[ChannelScales]:
        """Gives the scales of each output. Where no channels are stored, each output is one."""
        return self.spec.channels or [ChannelScales(axis=None, spreads=[spread]) for spread in self.spec.spread]

    def _errors(self, predictions: torch.Tensor, teacher: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each output, the student's squared errors and the teacher's squared deviations, by sample and channel."""
        outputs = zip(self._apart(predictions).values(), self._apart(teacher).values(), self._scales, strict=True)
        return [
            (channels.squared_errors(actual, wanted, scales), channels.squared_deviations(wanted, scales))
            for actual, wanted, scales in outputs
        ]


def _explained(name: str, kept: list[_Kept], over_channels: Callable[[torch.Tensor], torch.Tensor]) -> Measure:
    def reduce(items: np.ndarray) -> float:
        errors, deviations = torch.from_numpy(items).unbind(1)
        return 1 - float(over_channels(channels.unexplained(errors, deviations)))

    return Measure(name, np.stack([x.likeness for x in kept]), reduce)


def _evenly_spaced(split: Split, count: int) -> list[int]:
    return sorted(set(np.linspace(0, len(split.samples) - 1, count).astype(int).tolist()))


@torch.no_grad()
def _measure_channels(adapter: Adapter, split: Split, signature: Signature) -> list[ChannelScales]:
    sizes = [math.prod(shape) for shape in signature.outputs.values()]
    numbers = _evenly_spaced(split, max(_TRIED, min(_SURVEYED, _SURVEYED_VALUES // sum(sizes))))
    batches = (
        read_batch(split, list(signature.inputs), numbers[n : n + _TRIED]) for n in range(0, len(numbers), _TRIED)
    )
    predictions = torch.cat([adapter(*batch.inputs) for batch in batches])
    found = []
    for (name, shape), values in zip(signature.outputs.items(), predictions.split(sizes, 1), strict=True):
        _check_finite(name, values)
        found.append(channels.measure_scales(values.reshape(len(predictions), *shape)))
    return found


def _check_finite(name: str, output: torch.Tensor) -> None:
    if not output.isfinite().all():
        raise InputError(f"The model's {name} holds a NaN or an infinity.")


def _name_outputs(result: Any, inputs: list[str], samples: int) -> dict[str, torch.Tensor]:
    outputs = {}
    for path, part in leaves(result):
        name = "_".join(map(str, path))
        name = name if name[:1].isalpha() and name not in inputs else f"output_{name}".rstrip("_")
        if not (isinstance(part, torch.Tensor) and part.is_floating_point() and part.shape[:1] == (samples,)):
            found = f"{part.dtype} of {tuple(part.shape)}" if isinstance(part, torch.Tensor) else type(part).__name__
            raise InputError(
                f"For {samples} samples, the model's {name} is a {found}. Each output must be a tensor of floats "
                "with one row for each sample: wrap the model so that it stops before any choice or loss."
            )
        _check_finite(name, part)
        outputs[name] = part
    if not outputs:
        raise InputError("The model returns nothing.")
    return outputs


@torch.no_grad()
def _check_unchanged(adapter: Adapter, inputs: Inputs, expected: torch.Tensor) -> None:
    with _blaming(_CHANGES):
        error = (adapter(*inputs) - expected).abs().max()
    if not error <= _TOLERANCE * expected.abs().max():
        raise InputError(f"{_CHANGES}.")


def _are_classes(targets: list[Any], outputs: list[torch.Tensor]) -> bool:
    """As PyTorch's cross-entropy takes them, for outputs that have not passed a softmax."""
    if len(outputs) > 1 or outputs[0].ndim < 2 or outputs[0].shape[1] < 2:
        return False
    if not all(isinstance(x, int | np.integer | np.ndarray | torch.Tensor) for x in targets):
        return False
    tensors, logits = [torch.as_tensor(x) for x in targets], outputs[0]
    are_chances = logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-3
    return not are_chances and all(not x.is_floating_point() and x.shape == logits.shape[2:] for x in tensors)


@contextmanager
def _unfused() -> Iterator[None]:
    """The fused path of PyTorch's encoder gives zeros for padded tokens, and its other paths do not."""
    usual = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(usual)


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"{what}: {type(error).__name__}: {first_line(error)}") from error
