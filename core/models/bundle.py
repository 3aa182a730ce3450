"""A model with all that is needed to rebuild it, in memory and on disk. See docs/outputs.md."""

import gc
import shutil
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakValueDictionary

import torch
from pydantic import Field, ValidationError
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_file, hash_parts, hash_tensors
from slimgate.core.base.imports import is_lent, lend
from slimgate.core.base.process_memory import page_out, release_freed
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Precision, Workload
from slimgate.core.data.batch import Inputs
from slimgate.core.data.images import Preprocessing
from slimgate.core.data.photo_rules import PhotoRules
from slimgate.core.data.sequences import SequenceRules
from slimgate.core.data.signature import ChannelScales, Signature
from slimgate.core.data.tokens import Tokenization
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.generation_files import GENAI_CONFIG, STOCK_FILES
from slimgate.core.models.manifest_file import FORMAT_VERSION, MANIFEST, check_hashes, read_manifest_json
from slimgate.core.models.model_file import GgufFile, ModelFile
from slimgate.core.models.onnx_file import GRAPH_FILES, ONNX, OnnxFile
from slimgate.core.serving.graphs import GGUF
from slimgate.core.serving.served import TOKENIZER_FILES
from slimgate.core.structure.compact import narrow, widened_copy
from slimgate.core.structure.factors import Basis
from slimgate.core.structure.form import FileShortcuts, Form, apply_form, formed_structure
from slimgate.core.structure.layers import crashes_channels_last
from slimgate.core.structure.sites import Plan, Structure
from slimgate.core.structure.surgery import apply_plan

if TYPE_CHECKING:  # Tasks are a layer above. A model reaches its own only by name.
    from slimgate.core.tasks.plugin import TaskPlugin

WEIGHTS = "weights.safetensors"
SEEN = "seen_samples.bin"  # The fingerprints of the samples that were trained on or held out.
OPTIONAL_FILES = (*GRAPH_FILES, GGUF, *TOKENIZER_FILES, GENAI_CONFIG, SEEN)
_WORTH_SHARING = 256 * 2**20
_HELD: WeakValueDictionary[tuple[str, str], nn.Module] = WeakValueDictionary()


class State(Record):
    """The figures of a model between two stages. Quality is that on held-out data."""

    parameters: int
    size_bytes: int
    median_ms: float
    accuracy: float | None = None
    perplexity: float | None = None
    # Of a task that has no accuracy.
    score: float | None = Field(default=None, exclude_if=lambda score: score is None)
    agreement: float = 1.0
    kl: float = 0.0


class Transformation(Record):
    name: str
    before: State
    after: State
    was_undone: bool = False  # Training that did not beat its starting point, so that was kept.


class Origin(Record):
    """Where a model that ships comes from."""

    teacher: str  # It is named as in the recipe, with a registry's alias resolved.
    teacher_sha256: str | None  # This is None for random weights.
    data: str
    data_sha256: str
    samples: dict[str, int]  # This counts the train, holdout and reporting splits.
    date: str  # When the run ended, in ISO 8601 and UTC.
    run_seconds: float
    summary: str  # What was done, in one sentence.


class ModelSpec(Record):
    architecture: Architecture
    preprocessing: Preprocessing | Tokenization | Signature | SequenceRules | PhotoRules
    labels: list[str]  # The names of its outputs, if they have any.
    plan: Plan = {}
    sparse: list[str] = []  # Layers whose zeros must stay.
    form: Form = Form()
    # Of outputs that may be in any unit: how far each varies among the training samples.
    spread: list[float] = Field(default=[], exclude_if=lambda spread: not spread)
    # A module has the same for each channel of each output. Where they are absent, each output is one channel.
    channels: list[ChannelScales] = Field(default=[], exclude_if=lambda channels: not channels)
    # Sites that a trial cut has shown to be unsafe, each with the reason.
    whole: dict[str, str] = Field(default={}, exclude_if=lambda whole: not whole)
    # Whether its layers are alike, and its folder is also one that transformers loads.
    stock: bool = Field(default=False, exclude_if=lambda stock: not stock)
    # The file that ships was timed on this device.
    device: str = Field(default="cpu", exclude_if=lambda device: device == "cpu")
    # Of one that has several graphs: the precision of each, and the work that they leave out.
    graphs: dict[Literal["encoder", "model"], Precision] = Field(default={}, exclude_if=lambda graphs: not graphs)
    file_shortcuts: FileShortcuts = Field(default=FileShortcuts(), exclude_if=lambda shortcuts: not shortcuts)

    @property
    def structure(self) -> Structure:
        """Gives the structure of the teacher, before any change of form."""
        return self.architecture.structure(self.preprocessing.shape).leaving(self.whole)

    @property
    def task(self) -> "TaskPlugin":
        task = self.architecture.plugin()
        task.spec = self
        return task

    def portable_preprocessing(self) -> dict[str, Any]:
        return self.preprocessing.model_dump(exclude={"files"})

    def sized(self, workload: Workload) -> Workload:
        """The workload with its input size spelled out."""
        if isinstance(self.preprocessing, SequenceRules):
            return workload.model_copy(update={"lengths": "data"})
        if isinstance(self.preprocessing, PhotoRules):
            return workload.model_copy(update={"image_size": self.preprocessing.image_size})
        key = self.preprocessing.size_key
        return workload.model_copy(update={key: self.preprocessing.shape[-1]} if key else {})


class SmallInput(Record):
    """Tells a server how to make the small image itself, from the preprocessed one, and to cut the file at `tensor`."""

    tensor: str
    crop: int  # Pixels from the centre,
    image_size: int  # resized to so many.
    interpolation: str = "bilinear"
    antialias: bool = False


class Manifest(ModelSpec):
    format_version: int
    # This is the main graph's precision. The weights are in fp32, or in bf16 if the architecture is compact.
    precision: Precision
    files: dict[str, str]
    history: list[Transformation] = []  # Measured, and so no part of a bundle's digest.
    small_input: SmallInput | None = None
    origin: Origin | None = None


@dataclass(frozen=True)
class Stored:
    """A bundle's files, checked against their hashes. No model is built, so none of its code is needed."""

    spec: ModelSpec
    onnx: OnnxFile | None
    precision: Precision
    seen: bytes = b""  # This is empty in the bundles of older releases.
    gguf: GgufFile | None = None

    @property
    def file(self) -> ModelFile | None:
        return self.gguf or self.onnx

    @classmethod
    def open(cls, folder: Path) -> "Stored":
        manifest = _read_manifest(folder)
        listed = [name for name in (*OPTIONAL_FILES, *STOCK_FILES) if name in manifest.files]
        check_hashes(folder, {WEIGHTS: ""} | manifest.files, (WEIGHTS, *listed))
        preprocessing = manifest.preprocessing
        if files := {name: (folder / name).read_bytes().decode() for name in listed if name in TOKENIZER_FILES}:
            preprocessing = preprocessing.model_copy(update={"files": files})
        fields = {key: getattr(manifest, key) for key in ModelSpec.model_fields}
        spec = ModelSpec.model_validate(fields | {"preprocessing": preprocessing})
        seen = (folder / SEEN).read_bytes() if SEEN in listed else b""
        file = OnnxFile.of_bundle(folder, dict(manifest)) if ONNX in manifest.files else None
        return cls(spec, file, manifest.precision, seen, GgufFile(folder) if GGUF in manifest.files else None)


@dataclass(frozen=True)
class Bundle:
    """The model lies on the CPU in evaluation mode, and nothing changes it: stages work on copies."""

    model: nn.Module
    spec: ModelSpec
    onnx: OnnxFile | None = None
    precision: Precision = "fp32"
    seen: bytes = b""  # Of one that ships, the fingerprints of the samples that shaped it.
    gguf: GgufFile | None = None  # A bundle for llama.cpp has this in place of `onnx`.

    @property
    def file(self) -> ModelFile | None:
        """The one that a runtime loads, if the model has been exported."""
        return self.gguf or self.onnx

    @property
    def structure(self) -> Structure:
        """The sites of the unpruned architecture in this form, to which the plan refers."""
        return formed_structure(self.spec.structure, self.spec.form)

    @property
    def digest(self) -> str:
        return self.digest_with(self.spec.model_dump_json().encode() + self.seen)

    def digest_with(self, spec: str | bytes) -> str:
        unseen = [self.precision] if self.precision == "bf16" else []  # That file is the one of fp32.
        return hash_parts(
            [spec, hash_tensors(self.model.state_dict()), *(self.file.contents() if self.file else [b""]), *unseen]
        )

    @property
    def is_whole(self) -> bool:
        """Whether it computes what its teacher does."""
        return self.has_teacher_graph and not self.spec.sparse

    @property
    def has_teacher_graph(self) -> bool:
        return self.structure.removes_nothing(self.spec.plan) and not self.spec.form

    def working_copy(self, device: torch.device) -> nn.Module:
        fast = self.structure.any_layout and not any(map(crashes_channels_last, self.model.modules()))
        layout = torch.channels_last if fast else torch.contiguous_format
        return widened_copy(self.model).to(device, memory_format=layout)  # type: ignore[call-overload]

    def with_model(self, model: nn.Module) -> "Bundle":
        """Take over a working copy, once its stage is done with it."""
        model.zero_grad()
        if self.spec.architecture.compact:
            narrow(model)
        model.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return Bundle(model.eval().requires_grad_(True), self.spec)

    def formed(self, form: Form, bases: Mapping[str, Basis] | None = None) -> "Bundle":
        """Gives a teacher in another form. A factored layer that has no basis gets only its shapes."""
        model = apply_form(self.model, self.structure, form, bases or {}) if form else self.model
        return Bundle(model, self.spec.model_copy(update={"form": form}))

    def pruned(self, plan: Plan) -> "Bundle":
        model = apply_plan(self.model, self.structure, plan)
        return Bundle(model, self.spec.model_copy(update={"plan": plan}))

    def for_callers(self) -> nn.Module:
        return self.spec.task.for_callers(self.model)

    def example(self, batch_size: int, ragged: bool = False) -> Inputs:
        """Random inputs of the workload's size or, if `ragged`, short texts with padding."""
        return self.spec.preprocessing.example(batch_size, ragged)

    def save(self, folder: Path, history: Sequence[Transformation] = (), origin: Origin | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self.spec.architecture.compact:
            save_model(self.model, str(folder / WEIGHTS))
        else:  # Copies, because safetensors refuses a tensor that the model holds under two names.
            state = self.model.state_dict()
            save_file({x: state[x].clone(memory_format=torch.contiguous_format) for x in state}, folder / WEIGHTS)
        for name, text in self.spec.preprocessing.files.items():
            (folder / name).write_bytes(text.encode())
        exported = self.file.save(folder) + self.spec.task.save_for_others(folder, self) if self.file else []
        if self.seen:
            (folder / SEEN).write_bytes(self.seen)
            exported.append(SEEN)
        manifest = Manifest(
            **dict(self.spec),
            format_version=FORMAT_VERSION,
            small_input=self._small_input(),
            precision=self.precision,
            history=list(history),
            origin=origin,
            files={name: hash_file(folder / name) for name in (WEIGHTS, *self.spec.preprocessing.files, *exported)},
        )
        (folder / MANIFEST).write_text(manifest.model_dump_json(exclude={"preprocessing": {"files"}}), encoding="utf-8")
        for name in (name for name in manifest.files if name.endswith(".safetensors")):
            shutil.copymode(folder / MANIFEST, folder / name)  # safetensors lets only the owner read.

    def _small_input(self) -> SmallInput | None:
        form = self.spec.form
        if not (self.onnx and form.image_size) or self.spec.architecture.scaling:
            return None
        tensor = next(node.output[0] for node in self.onnx.graph().graph.node if node.op_type == "Resize")
        return SmallInput(
            tensor=tensor, crop=form.crop or self.spec.preprocessing.shape[-1], image_size=form.image_size
        )

    @classmethod
    def open(cls, folder: Path, mapped: bool = False) -> "Bundle":
        """If `mapped`, a large model's weights stay in their file, which must then never change."""
        stored = Stored.open(folder)
        spec = stored.spec
        try:
            structure = spec.structure
        except InputError:
            raise
        except Exception as error:  # A model's own code may raise anything.
            raise InputError(f"The model that {folder / MANIFEST} describes cannot be built: {error}") from error
        formed = formed_structure(structure, spec.form)
        if unknown := sorted(spec.plan.keys() - formed.keep_all().keys()):
            raise InputError(
                f"The plan in {folder / MANIFEST} cuts {unknown[0]}, which is no site here. "
                "If a package added this model's family, install that."
            )
        try:
            compact = spec.architecture.compact  # A cut of such a model shares its weights.
            model = spec.architecture.blank() if compact else spec.architecture.blueprint()
            model = apply_plan(apply_form(model, structure, spec.form, {}) if spec.form else model, formed, spec.plan)
            if compact:
                _map_weights(model, folder / WEIGHTS) if mapped else load_model(model, folder / WEIGHTS)
            else:
                model.load_state_dict(load_file(folder / WEIGHTS))
        except (AssertionError, AttributeError, RuntimeError, ValueError) as error:
            raise InputError(f"The plan in {folder / MANIFEST} does not fit the weights beside it.") from error
        return cls(model.eval(), spec, stored.onnx, stored.precision, stored.seen, stored.gguf)

    @classmethod
    def open_sharing(cls, folder: Path) -> "Bundle":
        """Opens the bundle for a stage, which changes no model.

        A large one is held once, though it be the teacher and the student.
        """
        manifest = _read_manifest(folder)
        if not manifest.architecture.compact and (folder / WEIGHTS).stat().st_size < _WORTH_SHARING:
            return cls.open(folder)
        gc.collect()  # This frees the models of earlier stages.
        release_freed()
        key = manifest.architecture.model_dump_json(), manifest.files[WEIGHTS]
        if (model := _HELD.get(key)) is None:
            _HELD[key] = (bundle := cls.open(folder, mapped=True)).model
            return bundle
        stored = Stored.open(folder)
        return cls(model, stored.spec, stored.onnx, stored.precision, stored.seen, stored.gguf)

    @classmethod
    def open_trusting(cls, folder: Path, architecture: str | None) -> "Bundle":
        """Opens a bundle from outside the run. It imports a module only if `architecture` names it."""
        stored = _read_manifest(folder).architecture
        if is_lent(stored.name):
            raise InputError(
                f"{folder} was made of a module that has no import path. Its model.onnx needs no code. "
                "For the PyTorch model, give `load` an unpruned instance as the architecture."
            )
        if architecture != stored.name and (architecture or stored.needs_trust):
            raise InputError(
                f"{folder} is built by {stored.name}. If you trust that, pass architecture={stored.name!r}, "
                f"or --set model.architecture={stored.name} on the command line."
            )
        return cls.open(folder)


def load(folder: str | Path, *, architecture: str | nn.Module | None = None) -> nn.Module:
    """The pruned model of a bundle, in evaluation mode. It is in fp32, but a large language model's matrices in bf16.

    A bundle of your own module imports it only if `architecture` repeats its import path.
    One that was made of a live module takes an unpruned instance there.
    """
    folder = Path(folder).expanduser()
    if not isinstance(architecture, nn.Module):
        return Bundle.open_trusting(folder, architecture).for_callers()
    if not is_lent(name := _read_manifest(folder).architecture.name):
        raise InputError(f"{folder} is built by {name}, and not from an instance.")
    with lend(architecture, name):
        return Bundle.open(folder).for_callers()


def _map_weights(model: nn.Module, path: Path) -> None:
    """The system can then drop their pages when it needs the room. Tied weights are stored under one of their names."""
    own, left = model.state_dict(keep_vars=True), set(model.parameters())
    for name, stored in load_file(path).items():
        if name not in own or own[name].shape != stored.shape:
            raise ValueError(f"{name} does not fit")
        own[name].data = stored
        left.discard(own[name])
        # A cache may keep one layer after the model has gone, and with it every page of the file that was read.
        weakref.finalize(model, page_out, stored.data_ptr(), stored.nbytes).atexit = False
    if left:
        raise ValueError("weights are missing")


def _read_manifest(folder: Path) -> Manifest:
    try:
        return Manifest.model_validate(read_manifest_json(folder))
    except ValidationError as error:
        raise InputError(f"{folder / MANIFEST} is not a readable manifest: {error}") from error
