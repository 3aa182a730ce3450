"""Load a checkpoint into a model. Nothing but tensors is unpickled."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from timm.models import load_state_dict
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.models.architecture import Architecture, select_outputs
from slimgate.core.models.libraries import hugging_face, torchvision_zoo


def load_weights(
    model: nn.Module, architecture: Architecture, heads: list[str], path: Path, headless: bool = False
) -> None:
    """The heads take as many outputs as the checkpoint has."""
    state, misfit = _read(architecture, path), f"{path} does not fit {architecture.name}"
    if headless:
        state = hugging_face.head_state(model) | state
    for head in heads:
        if f"{head}.weight" not in state:
            raise InputError(f"{misfit}: it holds no classifier named {head}.")
        select_outputs(model.get_submodule(head), [0] * len(state[f"{head}.weight"]))
    # Older checkpoints store buffers that the model now computes.
    unused = dict(model.named_buffers()).keys() - model.state_dict().keys()
    if architecture.library == "timm" and architecture.args.get("num_classes") == 0:
        named = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
        unused |= {key for key in state if key.rpartition(".")[0] in ([named] if isinstance(named, str) else named)}
    try:
        model.load_state_dict({key: tensor for key, tensor in state.items() if key not in unused})
    except RuntimeError as error:
        raise InputError(f"{misfit}: {str(error).splitlines()[1].strip()[:200]}") from error


def _read(architecture: Architecture, path: Path) -> dict[str, torch.Tensor]:
    try:
        if architecture.library == "transformers":
            return hugging_face.read_weights(path, architecture.task)
        state = load_state_dict(str(path), weights_only=True)
    except (AttributeError, EOFError, OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        if architecture.library == "transformers":
            raise InputError(f"transformers cannot load {path}: {str(error).splitlines()[0]}") from error
        raise InputError(f"{path} is not a safetensors file or a checkpoint of tensors alone.") from error
    if architecture.library == "torchvision":
        return {torchvision_zoo.current_name(key): tensor for key, tensor in state.items()}
    return state
