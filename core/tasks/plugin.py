"""The interface of a task: all that differs between classifying images, tagging words and so on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.plugins import LLAMA_CPP, TASKS
from slimgate.core.config.recipe import WEIGHTS_ONLY, Augmentation, DataConfig, Recipe, Workload
from slimgate.core.config.settings import flatten
from slimgate.core.data.batch import Batch, Entry, Inputs, Reader
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.data.sources import Layout
from slimgate.core.feeding.feed import Feed
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.fused_attention import fused_attention, use_attention
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.onnx_file import join_outputs
from slimgate.core.models.scores import Evaluation, Quality
from slimgate.core.models.source import TeacherSource
from slimgate.core.serving.graphs import MAIN
from slimgate.core.structure.layers import Wrapper

# A model's outputs, with one prediction along the first axis for each sample or token. Losses and scores take these.
Predictions = torch.Tensor
Predictor = Callable[[Inputs], Predictions]
Outputs = Iterable[tuple[Predictions, Any]]  # Each batch of a split comes with its right answers.
Arrays = dict[str, np.ndarray]
Runs = Mapping[str, Callable[[Arrays], Arrays]]  # This maps each graph's name to a function that runs it.


@dataclass(frozen=True)
class TeacherOptions:
    """How a teacher is to be loaded. The defaults load it as it was saved."""

    classes: list[str] = field(default_factory=list)  # The classes that the data has.
    size: int | None = None  # The side of an image in pixels, or the length of a text in tokens.
    keep_all_classes: bool = True  # Otherwise the head is narrowed to the data's classes.
    train: bool | str = False  # With "auto", the teacher is trained only if it does not fit the data.
    seed: int = 0


class TaskPlugin(Layout, ABC):
    """Other code calls these methods, and never asks which task it serves."""

    # These are keys of the recipe. A key that some task lists is refused for those that do not.
    keys: tuple[str, ...] = ()
    labels_itself = False  # Whether a sample is its own label.
    output = "logits"
    # Whether a request is all the calls that write a text. Files are then timed and scored on such requests.
    writes_text = False
    phases: tuple[str, ...] = ()  # Values of `workload.phase` that the report shows side by side.
    temperature, feature_weight = 2.0, 200.0  # What `auto` stands for in distillation.
    has_exact_outputs = False  # Whether int8 must leave the last steps in float, as the outputs differ in their units.
    fills_index = False  # Whether its outputs are stored, and compared with those of later versions.
    pruning_price = 1.0  # How many times the usual damage it takes to double the speed by pruning.
    has_usual_divergence = True  # Whether a divergence stands for about the same loss of quality in all its models.
    # The relative learning rate in distilling a transformer. Whitening magnifies its steps, and more undoes its refit.
    transformer_rate = 4e-4
    unlike_share = 0.0  # Of the batches, that are made-up text unlike the training text.
    # This is a divergence. Where a teacher gives all unlike texts nearly one answer, tiny errors are no collapse.
    least_variation = 0.1
    # A student that starts so near its teacher is not distilled on a CPU, whose few steps would gain nothing.
    untrained_divergence = 0.0
    refit_repeats = 1  # How many times each of `refit.rounds` runs on the cut that ships.
    cpu_share = 1.0  # A CPU gets this share of the usual samples and steps.
    least_stretch = 1.0  # How many times the usual fine-tuning even a heavy model may get on a CPU.
    most_stretch = 1.0  # How many times the usual fine-tuning a light model may get on a CPU.
    # `Architecture.plugin` and `ModelSpec.task` set these.
    spec: ModelSpec
    own_task: str | None
    # The rest is only for models of transformers.
    variants: Mapping[str, str] = {}  # The tasks of a "multi-label" or a "regression" head, and of a bare "backbone".
    auto_class: str
    wrapper: Callable[[Any], nn.Module]

    def class_name(self, model_type: str) -> str:
        """Names the class of transformers that builds this type of model for this task."""
        return self.auto_class

    def recognises(self, model_type: str, saved_as: str) -> bool:
        """Whether a saved model of transformers does this task, by its configuration."""
        return False

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        """Add the preprocessing and the labels of a saved model of transformers."""
        raise InputError(f"The task {listing.task} takes no models of transformers.")

    def check_recipe(self, recipe: Recipe) -> None:
        """Refuse the settings that this task cannot honour, beyond those that other tasks have in their `keys`."""

    def better_for(self, source: TeacherSource, config: DataConfig) -> str | None:
        """Another task, if this model and this data are meant for that. `model.task` overrules it."""
        return None

    @abstractmethod
    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        """Gives the teacher, and whether it has to be trained before it can teach."""

    def teacher_for(self, source: TeacherSource, data: TrainingData, options: TeacherOptions) -> tuple[Bundle, bool]:
        """Loads the teacher for a run. A task overrides this if it needs more of the data than its classes."""
        return self.load_teacher(source, options)

    def fitted(self, teacher: Bundle, data: TrainingData, reporting: Split | None = None) -> Bundle:
        """Adds to the teacher what the data's files themselves say about their preprocessing."""
        return teacher

    def classes(self, data: TrainingData) -> list[str]:
        return data.classes

    def learns_labels(self, data: TrainingData) -> bool:
        """Whether there is a label loss."""
        return self.labels_itself or bool(data.classes)

    def has_truth(self, split: Split) -> bool:
        """If not, the teacher is the judge."""
        return self.labels_itself or split.has_truth

    def lacks_chats(self, source: TeacherSource, train: Split) -> bool:
        """Whether the model is made for chats, and the data has none."""
        return False

    def other_splits(self) -> dict[str, Split]:
        """Built-in data that the report also scores, by its title."""
        return {}

    def check_teacher(self, teacher: Bundle, feed: Feed, trained_here: bool) -> None:
        """Refuse one with which no score would mean anything."""

    @abstractmethod
    def reader(
        self, split: Split, spec: ModelSpec, device: torch.device, augment: Augmentation, reread: bool
    ) -> Reader: ...

    def teacher_reader(
        self,
        split: Split,
        teacher: Bundle,
        spec: ModelSpec,
        device: torch.device,
        augment: Augmentation,
        reread: bool,
    ) -> Reader:
        """Opens a reader for the stages that compare a model with its teacher in PyTorch.

        These inputs may come from the teacher.
        """
        return self.reader(split, spec, device, augment, reread)

    def relabel(self, split: Split, spec: ModelSpec) -> tuple[Split, ModelSpec]:
        """For scoring a stored model on other data, which may spell its labels otherwise."""
        return split, spec

    @abstractmethod
    def divergence(self, student: Predictions, teacher: Predictions, temperature: float) -> torch.Tensor:
        """A mean over the predictions."""

    @abstractmethod
    def direction(self, predictions: Predictions, temperature: float, generator: torch.Generator) -> Predictions:
        """Noise whose covariance is the Hessian of the divergence at these predictions."""

    def label_loss(self, predictions: Predictions, targets: Any, smoothing: float = 0.0) -> torch.Tensor:
        """A task that learns from its teacher alone needs none."""
        raise NotImplementedError

    @abstractmethod
    def score(self, batches: Iterable[tuple[Predictions, Predictions, Any]], labels: list[str]) -> Evaluation:
        """Takes the student's predictions, the teacher's and the right answers."""

    def class_title(self, label: str) -> str:
        """A class's name for a reader."""
        return label

    def in_words(self, predictions: Predictions, entry: Entry | None) -> str:
        """The answer that the predictions of one input stand for. It is empty where that has no short form."""
        return ""

    def as_picture(self, predictions: Predictions, entry: Entry | None) -> str:
        """That answer drawn on its photo, as a JPEG in base64. It is empty for a task that draws none."""
        return ""

    def in_order_of(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Reorders `actual` to match `expected`, since two outputs may list the same things in another order."""
        return actual

    def most_held_out(self) -> int | None:
        """Limits the held-out samples of a task whose outputs are too large to keep for all of them."""
        return None

    def quality(self, batches: Iterable[tuple[Predictions, Any]], labels: list[str]) -> Quality:
        return self.score(((predictions, predictions, truth) for predictions, truth in batches), labels).student

    @abstractmethod
    def contest(
        self, old: Predictor, new: Predictor, teacher: Predictor | None, batches: Iterable[Batch]
    ) -> tuple[str, float, float]:
        """The measure's name, what `new` gains in it, and the chance of that. `teacher` stands in for labels."""

    def why_index_breaks(self, old: Outputs, new: Outputs, teacher: Outputs | None, limit: float) -> str | None:
        """Says what `new` would lose, beyond `limit` points, on an index that `old` has filled."""
        raise NotImplementedError

    def save_for_others(self, folder: Path, bundle: Bundle) -> list[str]:
        """Files with which other libraries run a bundle that has been exported. Gives their names."""
        return []

    def for_callers(self, model: Any) -> nn.Module:
        """The model as `load` gives it. This one must not change."""
        return model

    def traced(self, model: Any, inputs: Inputs, has_heads: bool) -> tuple[nn.Module, Inputs]:
        """Turn a copy of the model into the one that the file holds."""
        if isinstance(model, Wrapper) and has_heads:
            use_attention(model.model, fused_attention)
        return model, inputs

    def axes(self, inputs: Inputs) -> dict[str, dict[int, str]]:
        """The file's inputs and then its outputs, each with its dynamic axes."""
        return {name: {0: "batch"} for name in (*inputs.tensors, self.output)}

    def replay(self, runs: Runs, inputs: Inputs) -> np.ndarray:
        """Get the model's output from its graphs, by the calls that a server would make."""
        return join_outputs(list(runs[MAIN](inputs.arrays()).values()))

    def timed_inputs(self, inputs: Inputs, workload: Workload) -> Inputs:
        return inputs

    def timed_module(self, model: Any, inputs: Inputs, workload: Workload) -> tuple[nn.Module, Inputs]:
        """Gives the module and inputs to time, for a runtime that runs the module and not the file."""
        return model, inputs


def check_task(recipe: Recipe, name: str) -> None:
    """Refuse a setting that would do nothing for this kind of model."""
    TASKS[name].check_recipe(recipe)
    keys = {other: TASKS[other].keys for other in TASKS.names()}
    if recipe.workload.runtime == LLAMA_CPP and not TASKS[name].phases:
        raise InputError(f"The runtime {LLAMA_CPP} is for language models, and this model does {name}.")
    if recipe.precision in WEIGHTS_ONLY and not (TASKS[name].phases or TASKS[name].writes_text):
        raise InputError(f"The precision {recipe.precision} is for language models, and this model does {name}.")
    for key in flatten(recipe.model_dump(exclude_defaults=True)):
        key = ".".join(key.split(".")[:2])
        if (owners := [other for other in keys if key in keys[other]]) and name not in owners:
            raise InputError(f"{key} is for {', '.join(owners)}, and this model does {name}.")
