"""Find a teacher's weights and configuration: on the Hugging Face Hub, in a folder or in one file."""

import difflib
import json
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from pydantic import JsonValue

from slimgate.core.errors import InputError
from slimgate.core.hashing import hash_file, hash_parts
from slimgate.core.models.families import Architecture
from slimgate.core.recipe import ModelConfig
from slimgate.core.record import Record

CHECKPOINT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_PREPROCESSING_KEYS = ("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")


class TeacherSource(Record):
    architecture: Architecture
    preprocessing: dict[str, JsonValue]
    labels: list[str] | None
    weights: str | None  # None for random weights.
    weights_sha256: str | None

    @property
    def digest(self) -> str:
        return hash_parts([self.model_dump_json(exclude={"weights"})])


def locate_teacher(config: ModelConfig) -> TeacherSource:
    path = Path(config.id).expanduser()
    if config.architecture and not path.is_file():
        raise InputError(f"model.architecture goes with a checkpoint file, and {config.id} is not a file.")
    if path.is_file():
        if not config.architecture:
            raise InputError(f"Name the timm architecture of {path}, as in --set model.architecture=resnet18.")
        described, weights = _describe_timm_name(config.architecture), path
    elif path.is_dir():
        described = _read_config(path / "config.json")
        weights = next((path / name for name in _WEIGHT_FILES if (path / name).is_file()), path)
        if weights == path and config.pretrained:
            raise InputError(f"{path} holds neither {' nor '.join(_WEIGHT_FILES)}.")
    elif config.id.startswith((".", "/", "~")) or config.id.endswith(CHECKPOINT_SUFFIXES):
        raise InputError(f"The checkpoint {path} does not exist.")
    else:
        described, weights = _from_hub(config)

    settings = described.get("pretrained_cfg", described)
    args = described.get("model_args", {}) | config.args
    return TeacherSource(
        architecture=Architecture(name=described["architecture"], args=args),
        preprocessing=json.loads(json.dumps({key: settings[key] for key in _PREPROCESSING_KEYS if key in settings})),
        labels=config.labels or described.get("label_names") or settings.get("label_names"),
        weights=str(weights.absolute()) if config.pretrained else None,
        weights_sha256=hash_file(weights) if config.pretrained else None,
    )


def _from_hub(config: ModelConfig) -> tuple[dict[str, Any], Path]:
    repository = config.id.removeprefix("hf-hub:").removeprefix("hf_hub:")
    name = repository.removeprefix("timm/")
    if "/" in name:
        return _read_config(_download(repository, "config.json")), _download(repository, *_WEIGHT_FILES)
    described = _describe_timm_name(name)
    if not config.pretrained:
        return described, Path()
    if not described["pretrained_cfg"].get("hf_hub_id"):
        raise InputError(f"timm has no pretrained weights for {name}; set model.pretrained=false to train it.")
    return described, _download(described["pretrained_cfg"]["hf_hub_id"], *_WEIGHT_FILES)


def _describe_timm_name(name: str) -> dict[str, Any]:
    try:
        settings = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:
        settings = None
    if settings is None:
        close = difflib.get_close_matches(name, timm.list_pretrained() + timm.list_models(), n=1)
        raise InputError(f"timm has no model named {name}." + (f" Did you mean {close[0]}?" if close else ""))
    # The tag stays in the name, because some tags change the input size or the number of classes.
    return {"architecture": name, "pretrained_cfg": settings.to_dict()}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        described = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the model's configuration {path}: {error}") from error
    if not isinstance(described, dict) or "architecture" not in described:
        raise InputError(f"{path} names no timm architecture; slimgate prunes timm's ResNets and ViTs.")
    return described


def _download(repository: str, *alternatives: str) -> Path:
    for filename in alternatives:
        try:
            return Path(hf_hub_download(repository, filename))
        except RemoteEntryNotFoundError:
            continue
        except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
            reason = str(error).strip().splitlines()[0]
            raise InputError(f"Cannot download {filename} of {repository}: {reason}") from error
    raise InputError(f"{repository} holds no {' or '.join(alternatives)}.")
