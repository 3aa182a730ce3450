"""Find a teacher's architecture, preprocessing and weights from what the recipe names."""

import json
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_file, hash_parts, hash_tensors
from slimgate.core.base.imports import hash_source, is_lent, resolve
from slimgate.core.base.mirror import fresh_path
from slimgate.core.base.plugins import MODULE, load_plugin, plugin_sources
from slimgate.core.base.record import Record
from slimgate.core.base.secrets import referenced_variables
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.architecture import Architecture, Library
from slimgate.core.models.graphs import reading
from slimgate.core.models.graphs.listing import list_exported
from slimgate.core.models.libraries import hugging_face, lora, smp, timm_zoo, ultralytics_checkpoints
from slimgate.core.models.libraries.by_name import bare_name, list_named
from slimgate.core.models.libraries.hub import IMAGE_EMBEDDING, Listing, fetch, fetch_weights, read_json, weight_files
from slimgate.core.models.libraries.sentence_transformers import is_embedder, named_pooling

CHECKPOINT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
_PROCESSORS = ("tokenizer_config.json", "preprocessor_config.json")
# Core needs no MLflow, so what reads its registry is imported only for a teacher that lies there.
_REGISTRY = metadata.EntryPoint("models:/", "slimgate.steps.tracking.flavors:fetch_teacher", "slimgate.sources")


class TeacherSource(Record):
    origin: ModelConfig  # Finds it again, on another machine.
    architecture: Architecture
    preprocessing: dict[str, JsonValue]
    labels: list[str] | None
    weights: str | None  # This is None for random weights, and for those that the module brings along.
    adapter: str | None = Field(default=None, exclude_if=lambda adapter: adapter is None)
    weights_sha256: str | None
    headless: bool
    embeds: bool = False
    code_sha256: str  # This covers the user's own module, and the families that other packages add.

    @property
    def is_trained(self) -> bool:
        return self.weights_sha256 is not None

    @property
    def digest(self) -> str:
        return hash_parts([self.model_dump_json(exclude={"origin", "weights", "adapter", "embeds"})])

    @property
    def is_at_hand(self) -> bool:
        """Whether this machine has the very files."""
        try:
            return not self.weights or _hash_weights(self.weights, self.adapter) == self.weights_sha256
        except (InputError, OSError):
            return False


def _hash_weights(weights: str | Path, adapter: str | Path | None) -> str:
    files = reading.files_of(Path(weights)) if _is_onnx(weights) else weight_files(Path(weights))
    files += [Path(adapter), Path(adapter).with_name(lora.CONFIG)] if adapter else []
    return hash_parts(map(hash_file, files)) if len(files) > 1 else hash_file(files[0])


def _is_onnx(path: str | Path) -> bool:
    return str(path).lower().endswith(".onnx")


def locate_teacher(config: ModelConfig) -> TeacherSource:
    if config.id.startswith(_REGISTRY.name):
        uri, on_disk = load_plugin(_REGISTRY)(config)
        return locate_teacher(on_disk).model_copy(update={"origin": on_disk.model_copy(update={"id": uri})})
    own_task = config.task if ":" in (config.task or "") else None
    named = MODULE if own_task else config.task
    library, listing = _look_up(config.model_copy(update={"task": named}))
    task, args = named or listing.task, listing.args | config.args
    if config.pooling and task != "text-embedding":
        raise InputError(f"model.pooling is for a text encoder of transformers, and {config.id} is none.")
    if library == "timm" and (task == IMAGE_EMBEDDING or (not named and args.get("num_classes") == 0)):
        task, args = IMAGE_EMBEDDING, args | {"num_classes": 0}
    architecture = Architecture(
        library=library, task=task, name=listing.name, args=args, own_task=own_task, compact=listing.compact
    )
    given = config.model_dump(include={"mean", "std", "crop_pct", "max_length"}, exclude_none=True)
    if config.generation:
        given["generation"] = config.generation
    weights = listing.weights if config.pretrained else None
    own_code, weights_sha256 = "", _hash_weights(weights, listing.adapter) if weights else None
    if library == "python":
        own_code = hash_source(listing.name, *(model := architecture.build()).modules())
        if referenced_variables(args):
            # The arguments name only the variables, so the cache goes by the module that their values have built.
            own_code += hash_parts([str(model), hash_tensors(_initialised(model))])
        if config.pretrained and not weights:
            weights_sha256 = _hash_own_weights(architecture, model)
    if own_task:
        own_code += hash_source(own_task, resolve(own_task))
    return TeacherSource(
        origin=config,
        architecture=architecture,
        preprocessing=json.loads(json.dumps(listing.preprocessing | given)),
        labels=config.labels or listing.labels,
        weights=str(weights.absolute()) if weights else None,
        adapter=str(listing.adapter.absolute()) if weights and listing.adapter else None,
        weights_sha256=weights_sha256,
        headless=listing.headless,
        embeds=listing.embeds,
        code_sha256=hash_parts([own_code, *plugin_sources()]),
    )


def _initialised(model: nn.Module) -> dict[str, Any]:
    return {name: tensor for name, tensor in model.state_dict().items() if not nn.parameter.is_lazy(tensor)}


def _hash_own_weights(architecture: Architecture, model: nn.Module) -> str:
    is_blank = any(map(nn.parameter.is_lazy, model.parameters()))
    digest = "" if is_blank else hash_tensors(model.float().state_dict())
    if is_blank or not (
        is_lent(architecture.name) or digest == hash_tensors(architecture.build(seed=1).float().state_dict())
    ):
        raise InputError(
            f"{architecture.name} has no weights, or some that are random. Give the checkpoint as the model, "
            f"with --set model.architecture={architecture.name}, or set model.pretrained=false to train it."
        )
    return digest


def _look_up(config: ModelConfig) -> tuple[Library, Listing]:
    path = fresh_path(config.id)
    if config.id.lower().endswith(".ort"):
        raise InputError(f"{config.id} is in ONNX Runtime's own format. Give the ONNX file that it was made of.")
    if graph := _graph_at(path, config):
        return "onnx", list_exported(graph, config)
    if config.id.lower().endswith(".gguf"):
        raise InputError(
            f"{config.id} is a GGUF file, whose weights are usually quantized. "
            "Give the Hub id or the saved folder of the model that it was made of."
        )
    if path.is_file():
        if not config.architecture and ultralytics_checkpoints.is_checkpoint(path):
            return "ultralytics", ultralytics_checkpoints.list_checkpoint(path)
        if not config.architecture:
            raise InputError(f"Name the architecture of {path}, as in --set model.architecture=resnet18.")
        library, listing = list_named(config.architecture, pretrained=False)
        return library, replace(listing, weights=path)
    if not path.is_dir() and (config.id.startswith((".", "/", "~")) or config.id.endswith(CHECKPOINT_SUFFIXES)):
        raise InputError(f"The checkpoint {path} does not exist.")
    if config.architecture:
        raise InputError(f"model.architecture goes with a checkpoint file, and {config.id} is not a file.")
    if path.is_dir():
        return _saved(path, config)
    name = bare_name(config.id)
    return _saved(name, config) if "/" in name else list_named(name, config.pretrained)


def _saved(repository: str | Path, model: ModelConfig) -> tuple[Library, Listing]:
    pretrained, base, adapter = model.pretrained, repository, None
    if config := _own_config(repository):
        if smp.CLASS_KEY in config:
            return "smp", smp.list_saved(config, fetch_weights(repository) if pretrained else None)
        if "architecture" in config:
            return "timm", timm_zoo.list_saved(config, fetch_weights(repository) if pretrained else None)
    else:
        adapter, base, config = lora.open_adapter(repository)
        try:
            fetch(repository, *_PROCESSORS)
        except InputError:
            repository = base
    hugging_face.refuse_quantized(base, read_json(fetch(base, "config.json")) if adapter else config)
    listing = hugging_face.list_saved(repository, config, model.task, pretrained, named_pooling(model))
    if model.pooling and is_embedder(repository):
        raise InputError(f"{repository} has a modules.json, which says how it pools. Leave model.pooling out.")
    return "transformers", replace(listing, weights=fetch_weights(base) if pretrained else None, adapter=adapter)


def _graph_at(path: Path, config: ModelConfig) -> Path | None:
    """The ONNX file that is meant. A folder that also has PyTorch's weights means those, which allow more."""
    if _is_onnx(path):
        if not path.is_file():
            raise InputError(f"The file {path} does not exist.")
        return path
    if not path.is_dir() or not config.pretrained or _holds_weights(path):
        return None
    found = sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")])
    usual = [file for file in found if file.name == "model.onnx"] or found
    if len(usual) > 1:
        raise InputError(f"{path} holds several ONNX files, such as {usual[0].name} and {usual[1].name}. Name one.")
    return next(iter(usual), None)


def _holds_weights(folder: Path) -> bool:
    return any(path.name.endswith(CHECKPOINT_SUFFIXES) for path in folder.iterdir())


def _own_config(repository: str | Path) -> dict[str, Any] | None:
    """Reads the model's own configuration, or gives None for an adapter.

    One may lie beside a configuration of transformers, which then loads it too.
    """
    path = fetch(repository, "config.json", lora.CONFIG)
    if path.name == lora.CONFIG:
        return None
    config = read_json(path)
    if "model_type" in config:
        with suppress(InputError):
            fetch(repository, lora.CONFIG)
            return None
    if config.keys().isdisjoint(("architecture", "model_type", smp.CLASS_KEY)):
        raise InputError(f"{path} is neither timm's configuration nor that of transformers or of smp.")
    return config
