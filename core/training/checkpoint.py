"""A training state on disk: tensors and JSON in one safetensors file, replaced atomically."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from slimgate.core.progress import log


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    tensors: dict[str, torch.Tensor] = {}

    def set_aside(tensor: torch.Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {"__tensor__": key}

    text = json.dumps(state, default=set_aside)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".partial")
    save_file(tensors, unfinished, {"state": text})
    unfinished.replace(path)


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            return json.loads(
                file.metadata()["state"],
                object_hook=lambda item: file.get_tensor(item["__tensor__"]).clone() if "__tensor__" in item else item,
            )
    except SafetensorError:
        log.warning("The checkpoint %s is damaged, so this stage starts again.", path)
        return None
