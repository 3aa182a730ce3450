"""A training state on disk: tensors and JSON in one safetensors file, replaced atomically."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from slimgate.core.base.hashing import hash_parts, hash_tensors
from slimgate.core.base.progress import log


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    tensors: dict[str, torch.Tensor] = {}

    def set_aside(tensor: torch.Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {"__tensor__": key}

    text = json.dumps(state, default=set_aside)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}.partial")  # Two runs may do the same step at once.
    try:
        save_file(tensors, unfinished, {"state": text, "sha256": _digest(text, tensors)})
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    try:
        with safe_open(path, "pt") as file:
            notes, tensors = file.metadata() or {}, {key: file.get_tensor(key).clone() for key in list(file.keys())}
    except FileNotFoundError:
        return None
    except SafetensorError:
        notes, tensors = {}, {}
    text = notes.get("state", "")
    if notes.get("sha256") != _digest(text, tensors):
        log.warning("The checkpoint %s is damaged, so this stage starts again.", path)
        return None
    return json.loads(text, object_hook=lambda item: tensors[item["__tensor__"]] if "__tensor__" in item else item)


def _digest(text: str, tensors: dict[str, torch.Tensor]) -> str:
    return hash_parts([text, hash_tensors(tensors)])
