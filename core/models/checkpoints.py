"""Read the tensors of a checkpoint, however a training script has wrapped them. No code of the file's choice runs."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from slimgate.core.base.errors import InputError
from slimgate.core.models.libraries.hub import weight_files

State = dict[str, torch.Tensor]

# An average of the weights comes first, as it does in timm.
_WEIGHT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict", "model_state", "net")
_SAVE_TENSORS = "Save its state_dict(), or give the module itself to `compress`."


class _Ignored(list[Any]):
    """Stands in for each class and function that a checkpoint names beside its tensors."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _IgnoredDict:
    """PyTorch's safe loader fills only the built-in kinds."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def _stand_in(name: str) -> Any:
    if name == "builtins.getattr":  # It names methods and inner classes, which are then called.
        return lambda *_: _Ignored
    return _IgnoredDict if name.lower().endswith(("dict", "cfgnode")) else _Ignored


def read_checkpoint(path: Path) -> State:
    return {key: tensor for file in weight_files(path) for key, tensor in _weights_in(_load(file), file).items()}


def _load(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        names = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
        if any(name.endswith("/constants.pkl") for name in names):
            raise InputError(f"{path} is TorchScript, whose layers cannot be sliced. {_SAVE_TENSORS}")
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if names else []
        stand_ins: list[Any] = [(_stand_in(name), name) for name in foreign]
        with torch.serialization.safe_globals([*stand_ins, (_Ignored, "argparse.Namespace")]):
            return torch.load(path, "cpu", weights_only=True)
    except InputError:
        raise
    except (
        *(AttributeError, EOFError, IndexError, KeyError, OSError, RuntimeError, TypeError, ValueError),
        *(SafetensorError, pickle.UnpicklingError, zipfile.BadZipFile),
    ) as error:
        raise InputError(f"{path} is damaged, or is no safetensors file and no checkpoint of tensors alone.") from error


def _weights_in(content: Any, path: Path) -> State:
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a pickled object, such as a whole model, which is never run. {_SAVE_TENSORS}")
    states = {key: inner for key, inner in content.items() if isinstance(inner, Mapping) and _tensors(inner)}
    if named := next((key for key in _WEIGHT_KEYS if key in states), None):
        return _tensors(states[named])
    if len(own := _tensors(content)) > len(content) / 2:
        return own
    if len(states) == 1:
        return _tensors(*states.values())
    if states:
        raise InputError(f"{path} holds several sets of weights: {', '.join(map(str, states))}. Save the one to use.")
    raise InputError(
        f"{path} is no checkpoint of tensors alone: none lie under its keys {list(content)[:8]}. {_SAVE_TENSORS}"
    )


def _tensors(content: Mapping[Any, Any]) -> State:
    """`torch.compile` puts a word of its own into the names, at any depth."""
    tensors = {key: x for key, x in content.items() if isinstance(key, str) and isinstance(x, torch.Tensor)}
    return {key.replace("_orig_mod.", ""): tensor for key, tensor in tensors.items()}
