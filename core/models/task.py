"""All that differs between jobs. Each file of `tasks/` fills this in, and no other code asks which it serves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.plugins import LLAMA_CPP, TASKS
from slimgate.core.config.recipe import WEIGHTS_ONLY, Augmentation, DataConfig, Recipe, Workload
from slimgate.core.config.settings import flatten
from slimgate.core.data.batch import Batch, Inputs, Reader, Row
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.data.sources import Layout
from slimgate.core.models.fused_attention import fused_attention, use_attention
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.onnx_file import join_outputs
from slimgate.core.models.scores import Evaluation, Quality
from slimgate.core.serving.graphs import MAIN
from slimgate.core.structure.layers import Wrapper

if TYPE_CHECKING:
    from slimgate.core.models.architecture import Architecture
    from slimgate.core.models.bundle import Bundle, ModelSpec
    from slimgate.core.models.feed import Feed
    from slimgate.core.models.source import TeacherSource

# A model's output is cut into rows, one for each prediction. Losses and scores see only those.
Rows = torch.Tensor
Predictor = Callable[[Inputs], Rows]
Outputs = Iterable[tuple[Rows, Any]]  # Of each batch of a split, with its right answers.
Arrays = dict[str, np.ndarray]
Runs = Mapping[str, Callable[[Arrays], Arrays]]  # By its name, a call of each graph.


class Task(Layout, ABC):
    keys: tuple[str, ...] = ()  # Of the recipe. A key that some task lists is refused for those that do not.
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
    # In divergence. Where a teacher gives all unlike texts nearly one answer, tiny errors are no collapse.
    least_variation = 0.1
    # A student that starts so near its teacher is not distilled on a CPU, whose few steps would gain nothing.
    untrained_divergence = 0.0
    refit_repeats = 1  # How many times each of `refit.rounds` runs on the cut that ships.
    cpu_share = 1.0  # Of the usual samples and steps.
    least_stretch = 1.0  # How many times the usual fine-tuning even a heavy model may get on a CPU.
    most_stretch = 1.0  # How many times the usual fine-tuning a light model may get on a CPU.
    # `task_of` sets these.
    spec: "ModelSpec"
    own_task: str | None
    # Only for models of transformers.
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

    def better_for(self, source: "TeacherSource", config: DataConfig) -> str | None:
        """Another task, if this model and this data are meant for that. `model.task` overrules it."""
        return None

    @abstractmethod
    def load_teacher(
        self,
        source: "TeacherSource",
        classes: list[str],
        size: int | None,
        keep_all_classes: bool,
        train: bool | str,
        seed: int,
    ) -> tuple["Bundle", bool]:
        """The teacher, and whether it has to be trained before it can teach."""

    def teacher_for(
        self, source: "TeacherSource", data: TrainingData, size: int | None, keep_all_classes: bool, train: bool | str
    ) -> tuple["Bundle", bool]:
        """As `load_teacher`, for a task that needs more of the data than its classes."""
        return self.load_teacher(source, self.classes(data), size, keep_all_classes, train, data.seed)

    def fitted(self, teacher: "Bundle", data: TrainingData, reporting: Split | None = None) -> "Bundle":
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

    def lacks_chats(self, source: "TeacherSource", train: Split) -> bool:
        """Whether the model is made for chats, and the data has none."""
        return False

    def other_splits(self) -> dict[str, Split]:
        """Built-in data that the report also scores, by its title."""
        return {}

    def check_teacher(self, teacher: "Bundle", feed: "Feed", trained_here: bool) -> None:
        """Refuse one with which no score would mean anything."""

    @abstractmethod
    def reader(
        self, split: Split, spec: "ModelSpec", device: torch.device, augment: Augmentation, reread: bool
    ) -> Reader: ...

    def teacher_reader(
        self,
        split: Split,
        teacher: "Bundle",
        spec: "ModelSpec",
        device: torch.device,
        augment: Augmentation,
        reread: bool,
    ) -> Reader:
        """Opens a reader for the stages that compare a model with its teacher in PyTorch.

        These inputs may come from the teacher.
        """
        return self.reader(split, spec, device, augment, reread)

    def relabel(self, split: Split, spec: "ModelSpec") -> tuple[Split, "ModelSpec"]:
        """For scoring a stored model on other data, which may spell its labels otherwise."""
        return split, spec

    @abstractmethod
    def divergence(self, student: Rows, teacher: Rows, temperature: float) -> torch.Tensor:
        """A mean over the rows."""

    @abstractmethod
    def direction(self, rows: Rows, temperature: float, generator: torch.Generator) -> Rows:
        """Noise whose covariance is the Hessian of the divergence at these rows."""

    def label_loss(self, rows: Rows, targets: Any, smoothing: float = 0.0) -> torch.Tensor:
        """A task that learns from its teacher alone needs none."""
        raise NotImplementedError

    @abstractmethod
    def score(self, batches: Iterable[tuple[Rows, Rows, Any]], labels: list[str]) -> Evaluation:
        """Takes the student's rows, the teacher's and the right answers."""

    def class_title(self, label: str) -> str:
        """A class's name for a reader."""
        return label

    def in_words(self, rows: Rows, row: Row | None) -> str:
        """The answer that the rows of one input stand for. It is empty where that has no short form."""
        return ""

    def as_picture(self, rows: Rows, row: Row | None) -> str:
        """That answer drawn on its photo, as a JPEG in base64. It is empty for a task that draws none."""
        return ""

    def in_order_of(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Reorders `actual` to match `expected`, since two outputs may list the same things in another order."""
        return actual

    def most_held_out(self) -> int | None:
        """Limits the held-out samples of a task whose outputs are too large to keep for all of them."""
        return None

    def quality(self, batches: Iterable[tuple[Rows, Any]], labels: list[str]) -> Quality:
        return self.score(((rows, rows, truth) for rows, truth in batches), labels).student

    @abstractmethod
    def contest(
        self, old: Predictor, new: Predictor, teacher: Predictor | None, batches: Iterable[Batch]
    ) -> tuple[str, float, float]:
        """The measure's name, what `new` gains in it, and the chance of that. `teacher` stands in for labels."""

    def why_index_breaks(self, old: Outputs, new: Outputs, teacher: Outputs | None, limit: float) -> str | None:
        """Says what `new` would lose, beyond `limit` points, on an index that `old` has filled."""
        raise NotImplementedError

    def save_for_others(self, folder: Path, bundle: "Bundle") -> list[str]:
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


def task_of(architecture: "Architecture", spec: "ModelSpec | None" = None) -> Task:
    """Makes the architecture's task, which can train and score only if it has a `spec`."""
    task = TASKS[architecture.task]
    task.own_task = architecture.own_task
    if spec:
        task.spec = spec
    return task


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
