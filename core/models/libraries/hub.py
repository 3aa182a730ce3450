"""What a library says about a model, and its files, from a local folder or from the Hugging Face Hub."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from slimgate.core.base.errors import InputError

USUAL_TASK = "image-classification"  # Of the libraries whose models do not say.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Listing:
    """What a library says about one of its models."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    # For images, timm's input_size, crop_pct, crop_mode, interpolation, mean and std. For text, a Tokenization.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    labels: list[str] | None = None
    weights: Path | None = None
    task: str = USUAL_TASK
    headless: bool = False  # A text encoder that has not been taught any classes.


def fetch(repository: str | Path, *alternatives: str) -> Path:
    """The first of these files that the folder or the repository holds."""
    for filename in alternatives:
        if isinstance(repository, Path):
            if (repository / filename).is_file():
                return repository / filename
            continue
        try:
            return Path(hf_hub_download(repository, filename))
        except RemoteEntryNotFoundError:
            continue
        except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
            reason = str(error).strip().splitlines()[0]
            raise InputError(f"Cannot download {filename} of {repository}: {reason}") from error
    raise InputError(f"{repository} holds no {' or '.join(alternatives)}.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the model's configuration {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold keys and values.")
    return content
