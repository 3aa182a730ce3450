"""What a library says about a model, and its files, from a local folder or from the Hugging Face Hub."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    FileMetadataError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
)

from slimgate.core.base.downloads import download_failure
from slimgate.core.base.errors import Fault, InputError

USUAL_TASK = "image-classification"  # Of the libraries whose models do not say.
IMAGE_EMBEDDING = "image-embedding"
DETECTION, SEGMENTATION = "object-detection", "semantic-segmentation"
_INDEX = ".index.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", f"model.safetensors{_INDEX}", f"pytorch_model.bin{_INDEX}")
_MISTAKES = FileMetadataError, HFValidationError, OfflineModeIsEnabled  # The first: HF_ENDPOINT is no Hub.


@dataclass(frozen=True)
class Listing:
    """What a library says about one of its models."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    # For images, this has timm's input_size, crop_pct, crop_mode, interpolation, mean and std. For text, a
    # Tokenization.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    labels: list[str] | None = None
    weights: Path | None = None
    adapter: Path | None = None  # The weights of one that is merged into those.
    task: str = USUAL_TASK
    headless: bool = False  # A text encoder that has not been taught any classes.
    compact: bool = False  # Whether its matrices are held in bf16.
    embeds: bool = False  # One that sentence-transformers has saved.


def crop_share(crop: int, side: int) -> float:
    """The `crop_pct` of a transform that resizes to `side`. Dividing by it and rounding down gives that side again."""
    share = crop / side
    return share if math.floor(crop / share) == side else math.nextafter(share, 0)


def fetch(repository: str | Path, *alternatives: str) -> Path:
    """The first of these files that the folder or the repository holds."""
    if isinstance(repository, Path):
        found = next((repository / name for name in alternatives if (repository / name).is_file()), None)
    else:
        found = _download(repository, alternatives)
    if found is None:
        raise InputError(f"{repository} holds no {' or '.join(alternatives)}.")
    return found


def fetch_weights(repository: str | Path) -> Path:
    """The one file, or the index with its shards beside it."""
    for shard in weight_files(path := fetch(repository, *WEIGHT_FILES)):
        if shard != path:
            fetch(repository, shard.name)
    return path


def weight_files(path: Path) -> list[Path]:
    if not path.name.endswith(_INDEX):
        return [path]
    shards = read_json(path).get("weight_map")
    if not (isinstance(shards, dict) and shards and all(x and Path(str(x)).name == x for x in shards.values())):
        raise InputError(f"{path} must have a weight_map that names files of its own folder.")
    return [path.with_name(name) for name in sorted(set(shards.values()))]


def _download(repository: str, alternatives: tuple[str, ...]) -> Path | None:
    for position, filename in enumerate(alternatives):
        try:
            return Path(hf_hub_download(repository, filename))
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:  # Those of httpx and hf_xet have no other common base.
            failure = download_failure(f"Cannot download {filename} of {repository}", error, _MISTAKES)
            if isinstance(failure, Fault) or isinstance(error, LocalEntryNotFoundError):
                # With no word from the Hub, only the cache is asked: a hiccup must not fetch another file than usual.
                # It gives a path, a mark for a file that the repository is known to lack, or None.
                known = [try_to_load_from_cache(repository, name) for name in alternatives[position:]]
                cached = next((Path(path) for path in known if isinstance(path, str)), None)
                if cached or None not in known:
                    return cached
            raise failure from error
    return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the model's configuration {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold keys and values.")
    return content
