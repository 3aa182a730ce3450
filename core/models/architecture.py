"""How to build a model again, from names and plain values."""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch
from pydantic import Field, JsonValue, PositiveInt
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.plugins import TASKS
from slimgate.core.base.record import Record
from slimgate.core.models.graphs import module as graphs
from slimgate.core.models.libraries import (
    hugging_face,
    own_module,
    smp,
    timm_zoo,
    torchvision_zoo,
    ultralytics_checkpoints,
)
from slimgate.core.models.libraries.hub import IMAGE_EMBEDDING, USUAL_TASK
from slimgate.core.structure.adapter import Adapter
from slimgate.core.structure.dense.models import DenseHead, DenseModel
from slimgate.core.structure.describe import describe
from slimgate.core.structure.graph.recorder import Shape, Slot, as_slots
from slimgate.core.structure.plain import make_plain, wake
from slimgate.core.structure.scaling import Scaling
from slimgate.core.structure.sites import Structure
from slimgate.core.structure.sub_pixel import SubPixelConv

if TYPE_CHECKING:  # Tasks are a layer above. A model reaches its own only by name.
    from slimgate.core.tasks.plugin import TaskPlugin

Library = Literal["timm", "torchvision", "transformers", "python", "onnx", "smp", "ultralytics"]

_BUILDERS: dict[Library, Callable[[str, dict[str, Any]], nn.Module]] = {
    "timm": timm_zoo.build,
    "torchvision": torchvision_zoo.build,
    "python": own_module.build,
    "smp": smp.build,
    "ultralytics": ultralytics_checkpoints.build,
}


class Architecture(Record):
    library: Library = "timm"
    task: str = USUAL_TASK
    name: str
    args: dict[str, JsonValue] = {}
    heads: dict[str, PositiveInt] = {}  # The layers that write a classifier's logits, and how many each writes.
    # Of a module on the user's own samples: the names by which it is called, if any, and their `Task`.
    keywords: list[str] | None = Field(default=None, exclude_if=lambda keywords: keywords is None)
    own_task: str | None = Field(default=None, exclude_if=lambda path: path is None)
    # The inputs on which it is rewritten into plain layers. Without them, its weights are named as its code has them.
    plain_on: tuple[Slot, ...] = Field(default=(), exclude_if=lambda slots: not slots)
    compact: bool = Field(default=False, exclude_if=lambda compact: not compact)  # Whether its matrices are in bf16.
    # Whether its transposed convolutions are rewritten into plain ones too.
    sub_pixel: bool = Field(default=False, exclude_if=lambda is_set: not is_set)
    # How a detector or a segmenter writes its outputs, and how such a model or a module takes smaller images.
    dense: DenseHead | None = Field(default=None, exclude_if=lambda dense: dense is None)
    scaling: Scaling | None = Field(default=None, exclude_if=lambda scaling: scaling is None)

    @property
    def has_one_logit(self) -> bool:
        return 1 in self.heads.values()

    @property
    def is_graph(self) -> bool:
        """Whether the teacher is only an ONNX file. Its graph is among the weights."""
        return self.library == "onnx"

    @property
    def needs_trust(self) -> bool:
        """Whether building it runs code that its description names. Ultralytics evaluates parts of its own."""
        return self.library in ("python", "ultralytics")

    def plugin(self) -> "TaskPlugin":
        """Makes this model's task. That of a `ModelSpec` can also train and score."""
        task = TASKS[self.task]
        task.own_task = self.own_task
        return task

    def build(self, seed: int = 0) -> nn.Module:
        model = self.finished(self.as_written(seed))
        for name, outputs in () if self.is_graph else self.heads.items():
            if len(model.get_parameter(f"{name}.weight")) != outputs:
                renew_head(model.get_submodule(name), outputs, seed)
        return model

    def blank(self) -> nn.Module:
        """Builds an empty model of transformers. Its weights are not set, and take no memory until they are."""
        from transformers.initialization import no_init_weights

        with no_init_weights():
            model: Any = self.build()
        model.model.tie_weights()
        return model

    def as_written(self, seed: int) -> nn.Module:
        """The model that the user's checkpoints fit."""
        builder = _BUILDERS.get(self.library) or functools.partial(
            hugging_face.build, task=self.task, compact=self.compact
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                args = copy.deepcopy(self.args)
                model = graphs.build(self.task, args) if self.is_graph else builder(self.name, args)
            except InputError:
                raise
            except (AssertionError, TypeError, ValueError) as error:
                raise InputError(f"{self.name} cannot be built with {self.args}: {error}") from error
        torchvision_zoo.drop_version_checks(model)
        if self.dense:
            model = DenseModel(
                model.get_submodule("model" if self.library == "transformers" else ""), self.dense, self.scaling
            )
        model = (model if self.keywords is None else Adapter(model, self.keywords, self.scaling)).eval()
        if self.plain_on:
            wake(model, self.plain_on, seed)
        for parameter in model.parameters():
            parameter.requires_grad = True  # A lazy one refuses the method.
        return model

    def finished(self, written: nn.Module) -> nn.Module:
        if self.plain_on:
            make_plain(written, self.plain_on, self._gives_logits, self.sub_pixel)
        return written

    def made_plain(self, written: nn.Module, shape: Shape, seed: int) -> "Architecture":
        """Rewrites the model. The result builds it so."""
        if self.is_graph:
            return self
        slots = as_slots(shape)
        changed = wake(written, slots, seed) | make_plain(written, slots, self._gives_logits, sub_pixel=True)
        sub_pixel = any(isinstance(layer, SubPixelConv) for layer in written.modules())
        return self.model_copy(update={"plain_on": slots, "sub_pixel": sub_pixel}) if changed else self

    @property
    def _gives_logits(self) -> bool:
        return self.keywords is None and self.task != IMAGE_EMBEDDING

    def blueprint(self) -> nn.Module:
        """A model that all callers share, and so must copy. Random weights take longer to draw than to copy."""
        return _blueprint(self.model_dump_json())

    def structure(self, shape: Shape) -> Structure:
        if self.is_graph:
            int8: Any = self.args.get("int8", "static")
            return Structure((), (), int8, left_whole={"all": "it is an ONNX file"}, any_layout=False)
        return _structure(self.model_dump_json(), shape)


def renew_head(head: Any, outputs: int, seed: int) -> None:
    select_outputs(head, [0] * outputs)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        head.reset_parameters()


def select_outputs(head: Any, outputs: list[int]) -> None:
    head.weight = nn.Parameter(head.weight.detach()[outputs])
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias.detach()[outputs])
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", len(outputs))


@functools.lru_cache(maxsize=1)
def _blueprint(architecture: str) -> nn.Module:
    parsed = Architecture.model_validate_json(architecture)
    return parsed.blank() if parsed.task == "text-generation" else parsed.build()  # Only its shapes are used.


@functools.lru_cache(maxsize=16)
def _structure(architecture: str, shape: Shape) -> Structure:
    return describe(_blueprint(architecture), shape)
