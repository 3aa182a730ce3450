"""A teacher from MLflow's registry, as files that slimgate reads. No flavor's loader runs, as each may run code."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import timm
import yaml
from filelock import FileLock
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from slimgate.core.base.downloads import download_failure
from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.mirror import cache_folder
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.source import CHECKPOINT_SUFFIXES
from slimgate.core.models.whole_models import read_whole_model
from slimgate.steps.faults import tracking_address
from slimgate.steps.tracking import tags
from slimgate.steps.tracking.listing import find_version
from slimgate.steps.tracking.versions import downloaded

_WEIGHTS, _TIMM_NAME = "slimgate-weights.safetensors", "slimgate-timm-name.txt"
_HUB_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors", "pytorch_model*.bin"]


def fetch_teacher(config: ModelConfig) -> tuple[str, ModelConfig]:
    """The version's own URI, which no moved alias changes, and the same teacher by its files on this machine."""
    version = find_version(config.id)
    uri = f"models:/{version.name}/{version.version}"
    if tags.BUNDLE in version.tags:
        raise InputError(f"{uri} is a student of slimgate. Compress its teacher again, with the new target.")
    folder = cache_folder("teachers") / hash_parts([tracking_address(), uri, str(version.creation_timestamp)])[:32]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with downloaded(version) as files, tempfile.TemporaryDirectory(dir=folder.parent) as staging:
                _unpack(files)
                shutil.copytree(files, Path(staging, "files")).rename(folder)
    return uri, _on_disk(uri, folder, config)


def _flavors_of(folder: Path) -> dict[str, Any]:
    described = folder / "MLmodel"
    return yaml.safe_load(described.read_bytes()).get("flavors", {}) if described.is_file() else {}


def _unpack(folder: Path) -> None:
    """Brings a flavor's files into the layout that its library saves."""
    flavors = _flavors_of(folder)
    if "transformers" in flavors:
        _unpack_transformers(folder, flavors["transformers"])
    elif "pytorch" in flavors:
        saved = next((path for name in ("model.pt2", "model.pth") for path in folder.glob(f"*/{name}")), None)
        if saved is None:
            raise InputError("This version of the pytorch flavor holds neither model.pt2 nor model.pth.")
        state, settings = read_whole_model(saved)
        save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, folder / _WEIGHTS)
        saved.unlink()
        if isinstance(name := settings.get("architecture"), str):
            (folder / _TIMM_NAME).write_text(f"{name}.{settings.get('tag') or ''}".rstrip("."))


def _unpack_transformers(folder: Path, flavor: dict[str, Any]) -> None:
    model = folder / "model"
    if base := flavor.get("local_base_model_path"):
        if not Path(base).is_dir():
            raise InputError(f"This version keeps its base model at {base}, which this machine lacks.")
        shutil.copytree(base, model)
    elif not model.is_dir():  # With `save_pretrained=False`, it holds only a reference to the Hub.
        name, revision = flavor["source_model_name"], flavor.get("source_model_revision")
        try:
            shutil.copytree(snapshot_download(name, revision=revision, allow_patterns=_HUB_FILES), model)
        except Exception as error:  # Those of the Hub's client have no common base.
            raise download_failure(f"Cannot download {name}, to which this version refers", error) from error
    # The tokenizer, the image processor and an adapter lie apart from the model.
    for part in (*folder.glob("components/*/"), *folder.glob("peft/")):
        shutil.copytree(part, model, dirs_exist_ok=True)


def _on_disk(uri: str, folder: Path, config: ModelConfig) -> ModelConfig:
    flavors, architecture = _flavors_of(folder), config.architecture
    if "transformers" in flavors:
        path = folder / "model"
    elif "sentence_transformers" in flavors:
        path = folder / "model.sentence_transformer"
    elif "onnx" in flavors:
        path = folder / Path(flavors["onnx"]["data"]).name
    elif "pytorch" in flavors:
        path = folder / _WEIGHTS
        if not architecture and (folder / _TIMM_NAME).is_file():
            # Only a name in timm's own list counts, so that the file cannot name code to import.
            named = (folder / _TIMM_NAME).read_text()
            architecture = named if ":" not in named and timm.is_model(named) else None
        if not architecture:
            raise InputError(
                f"Only the weights of {uri} are read, and its code is never run. Name its architecture: "
                "--set model.architecture=resnet18, torchvision:resnet18, or the import path of your own class."
            )
    else:
        path = _find_saved_model(uri, folder, config, list(flavors))
    return config.model_copy(update={"id": str(path), "architecture": architecture})


def _find_saved_model(uri: str, folder: Path, config: ModelConfig, flavors: list[str]) -> Path:
    """A version may also be just a folder of files."""
    if config.architecture:
        found = [path for path in folder.rglob("*") if path.name.endswith(CHECKPOINT_SUFFIXES)]
    else:
        found = [path.parent for path in folder.rglob("modules.json")]
        found = found or [path.parent for path in folder.rglob("config.json")]
    found = found or list(folder.rglob("*.onnx"))
    if len(found) != 1:
        kind = f" Its flavors are {', '.join(flavors)}." if flavors else ""
        raise InputError(
            f"{uri} must be of the flavor pytorch, transformers, sentence_transformers or onnx, or hold one saved "
            f"model, or one checkpoint whose model.architecture you name. It holds {len(found)}.{kind}"
        )
    return found[0]
