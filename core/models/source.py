"""Find a teacher's architecture, preprocessing and weights from what the recipe names."""

import json
from dataclasses import replace
from pathlib import Path

from pydantic import JsonValue
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_file, hash_parts, hash_tensors
from slimgate.core.base.imports import hash_source, is_lent, resolve
from slimgate.core.base.mirror import fresh_path
from slimgate.core.base.plugins import MODULE, plugin_sources
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.architecture import Architecture, Library
from slimgate.core.models.libraries import hugging_face, timm_zoo, torchvision_zoo
from slimgate.core.models.libraries.hub import WEIGHT_FILES, Listing, fetch, read_json

CHECKPOINT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
_EMBEDDING = "image-embedding"


class TeacherSource(Record):
    origin: ModelConfig  # Finds it again, on another machine.
    architecture: Architecture
    preprocessing: dict[str, JsonValue]
    labels: list[str] | None
    weights: str | None  # None for random weights, and for those that the module brings along.
    weights_sha256: str | None
    headless: bool
    embeds: bool = False
    code_sha256: str  # Of the user's own module, and of the families that other packages add.

    @property
    def is_trained(self) -> bool:
        return self.weights_sha256 is not None

    @property
    def digest(self) -> str:
        return hash_parts([self.model_dump_json(exclude={"origin", "weights", "embeds"})])


def locate_teacher(config: ModelConfig) -> TeacherSource:
    own_task = config.task if ":" in (config.task or "") else None
    named = MODULE if own_task else config.task
    library, listing = _look_up(config.model_copy(update={"task": named}))
    task, args = named or listing.task, listing.args | config.args
    if library == "timm" and (task == _EMBEDDING or (not named and args.get("num_classes") == 0)):
        task, args = _EMBEDDING, args | {"num_classes": 0}
    architecture = Architecture(library=library, task=task, name=listing.name, args=args, own_task=own_task)
    given = config.model_dump(include={"mean", "std", "crop_pct"}, exclude_none=True)
    weights = listing.weights if config.pretrained else None
    own_code, weights_sha256 = "", hash_file(weights) if weights else None
    if library == "python":
        own_code = hash_source(listing.name, *(model := architecture.build()).modules())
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
        weights_sha256=weights_sha256,
        headless=listing.headless,
        embeds=listing.embeds,
        code_sha256=hash_parts([own_code, *plugin_sources()]),
    )


def _hash_own_weights(architecture: Architecture, model: nn.Module) -> str:
    digest = hash_tensors(model.float().state_dict())
    if not is_lent(architecture.name) and digest != hash_tensors(architecture.build(seed=1).float().state_dict()):
        raise InputError(
            f"{architecture.name} has no weights, or some that are random. Give the checkpoint as the model, "
            f"with --set model.architecture={architecture.name}, or set model.pretrained=false to train it."
        )
    return digest


def _look_up(config: ModelConfig) -> tuple[Library, Listing]:
    if config.id.startswith("models:/"):
        raise InputError(f"{config.id} is in MLflow's registry, which only `slimgate run` and its pipeline read.")
    path = fresh_path(config.id)
    if path.is_file():
        if not config.architecture:
            raise InputError(f"Name the architecture of {path}, as in --set model.architecture=resnet18.")
        library, listing = _named(config.architecture, pretrained=False)
        return library, replace(listing, weights=path)
    if not path.is_dir() and (config.id.startswith((".", "/", "~")) or config.id.endswith(CHECKPOINT_SUFFIXES)):
        raise InputError(f"The checkpoint {path} does not exist.")
    if config.architecture:
        raise InputError(f"model.architecture goes with a checkpoint file, and {config.id} is not a file.")
    if path.is_dir():
        return _saved(path, config)
    name = config.id.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    return _saved(name, config) if "/" in name else _named(name, config.pretrained)


def _named(name: str, pretrained: bool) -> tuple[Library, Listing]:
    if name.startswith(torchvision_zoo.PREFIX):
        return "torchvision", torchvision_zoo.list_named(name.removeprefix(torchvision_zoo.PREFIX), pretrained)
    if ":" not in name:
        return "timm", timm_zoo.list_named(name, pretrained)
    return "python", Listing(name)


def _saved(repository: str | Path, model: ModelConfig) -> tuple[Library, Listing]:
    pretrained = model.pretrained
    path = fetch(repository, "config.json")
    config = read_json(path)
    if "architecture" not in config and "model_type" not in config:
        raise InputError(f"{path} is neither timm's configuration nor that of transformers.")
    if "architecture" in config:
        return "timm", timm_zoo.list_saved(config, fetch(repository, *WEIGHT_FILES) if pretrained else None)
    listing = hugging_face.list_saved(repository, config, model.task, pretrained)
    return "transformers", replace(listing, weights=fetch(repository, *WEIGHT_FILES) if pretrained else None)
