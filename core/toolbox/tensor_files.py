"""Tensors that the user brings: scores, or token ids."""

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from slimgate.core.base.errors import InputError
from slimgate.core.base.mirror import local_path


def read_tensors(location: str, shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    """Reads the tensors that `shapes` names, each in that shape. Others are passed over."""
    try:
        found = load_file(local_path(location))
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {location} as a safetensors file: {error}") from error
    for name, shape in shapes.items():
        if name not in found:
            raise InputError(f"{location} lacks {name}. It has {', '.join(list(found)[:3]) or 'no tensors'}.")
        if found[name].shape != shape:
            raise InputError(f"{location}: {name} must have the shape {list(shape)}, not {list(found[name].shape)}.")
        if not found[name].isfinite().all():
            raise InputError(f"{location}: {name} is not finite.")
    return {name: found[name] for name in shapes}
