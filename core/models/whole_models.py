"""The weights of a model that PyTorch has saved whole, by pickle or by torch.export. None of the file's code runs."""

import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from slimgate.core.base.errors import InputError
from slimgate.core.models.checkpoints import State

_WEIGHTS_INDEX = "/data/weights/model_weights_config.json"
# The keys are the types' numbers in the schema of torch.export.
_TYPES = {4: torch.int32, 5: torch.int64, 6: torch.float16, 7: torch.float32, 8: torch.float64, 12: torch.bool}
_TYPES |= {1: torch.uint8, 2: torch.int8, 3: torch.int16, 13: torch.bfloat16}
_DAMAGE = (AttributeError, EOFError, IndexError, KeyError, OSError, RuntimeError, TypeError, ValueError)


def read_whole_model(path: Path) -> tuple[State, dict[str, Any]]:
    """Its state, and the settings that a pickled model of timm carries. Those are empty for any other."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if any(name.endswith("/constants.pkl") for name in names):
                raise InputError(f"{path.name} is TorchScript, whose layers cannot be sliced. Log the module itself.")
            if index := next((name for name in names if name.endswith(_WEIGHTS_INDEX)), None):
                return _read_exported(archive, index), {}
        inert: Any = SimpleNamespace(__name__=__name__, Unpickler=_InertUnpickler)
        model = torch.load(path, "cpu", pickle_module=inert, weights_only=False)
        while "_orig_mod" in model.state["_modules"]:  # torch.compile wraps a model in another.
            model = model.state["_modules"]["_orig_mod"]
        settings = model.state.get("pretrained_cfg")
        return dict(_tensors_in(model, "")), settings if isinstance(settings, dict) else {}
    except InputError:
        raise
    except (*_DAMAGE, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise InputError(f"The weights in {path.name} cannot be read without running its code.") from error


def _read_exported(archive: zipfile.ZipFile, index: str) -> State:
    """`torch.export.load` may unpickle and evaluate what it finds. Plain tensors lie there as raw bytes."""
    state = {}
    for name, entry in json.loads(archive.read(index))["config"].items():
        if entry["use_pickle"]:
            raise ValueError(f"{name} is pickled")
        meta, content = entry["tensor_meta"], archive.read(f"{index.rpartition('/')[0]}/{entry['path_name']}")
        sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        values = torch.frombuffer(bytearray(content), dtype=_TYPES[meta["dtype"]])
        state[name] = values.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return state


def _tensors_in(module: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    """What `state_dict` would give."""
    state = module.state
    for name, tensor in (*state["_parameters"].items(), *state["_buffers"].items()):
        if isinstance(tensor, torch.Tensor) and name not in state.get("_non_persistent_buffers_set", ()):
            yield prefix + name, tensor
    for name, child in state["_modules"].items():
        if child is not None:
            yield from _tensors_in(child, f"{prefix}{name}.")


class _Inert:
    """Stands in for every class, function and object that a pickle names. It only keeps the state that it is given."""

    state: Any = None

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __call__(self, *_: Any, **__: Any) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: Any) -> None: ...

    def append(self, _: Any) -> None: ...


def _new_inert_class(*_: Any) -> type:
    return type("Inert", (_Inert,), {})


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """A pickle can set attributes of what it gets here, so all of it is made anew, or is built in."""
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("builtins", "__builtin__") and name == "set":
            return set
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: torch._utils._rebuild_tensor(storage, offset, size, stride)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if name == "_make_skeleton_class":  # So cloudpickle stores a class that a script has defined.
            return lambda *_: _new_inert_class()
        return _new_inert_class()
