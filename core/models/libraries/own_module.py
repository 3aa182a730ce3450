"""The user's own `nn.Module`, named by an import path such as `nets.small:Net`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_file, hash_parts


def build(path: str, args: dict[str, Any]) -> nn.Module:
    module, _, attribute = path.partition(":")
    # A console script, unlike `python`, does not look in the current folder.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        factory = getattr(importlib.import_module(module), attribute)
    except (AttributeError, ImportError, SyntaxError) as error:
        raise InputError(f"Cannot import {path}: {error}") from error
    model = factory(**args)
    if not isinstance(model, nn.Module):
        raise InputError(f"{path} gives a {type(model).__name__}, not an nn.Module.")
    return model


def hash_source(path: str, model: nn.Module) -> str:
    """Covers the file that `path` names, and every file that defines one of the model's classes."""
    classes = {kind for layer in model.modules() for kind in type(layer).__mro__}
    names = sorted({path.partition(":")[0], *(kind.__module__ for kind in classes)})
    files = [getattr(sys.modules.get(name), "__file__", None) for name in names]
    return hash_parts(hash_file(Path(file)) for file in files if file)
