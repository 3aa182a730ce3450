"""The user's own objects: by an import path such as `nets.small:Net`, or lent by a running program."""

import importlib
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_file, hash_parts

_LIVE = "live:"
_lent: dict[str, Any] = {}


def is_lent(name: str) -> bool:
    return name.startswith(_LIVE) and "@" in name


def names_code(name: str) -> bool:
    return is_lent(name) or (bool(re.fullmatch(r"[^\W\d][\w.]*:\w+", name)) and not Path(name).exists())


@contextmanager
def lend(thing: Any, name: str | None = None) -> Iterator[str]:
    """A new name is never used twice, as caches go by it."""
    name = name or f"{_LIVE}{type(thing).__name__}@{uuid.uuid4().hex[:12]}"
    _lent[name] = thing
    try:
        yield name
    finally:
        del _lent[name]


def resolve(path: str) -> Any:
    if path in _lent:
        return _lent[path]
    if is_lent(path):
        raise InputError(f"{path} was an object that `compress` was given, and no other program can import it.")
    module, _, attribute = path.partition(":")
    # A console script, unlike `python`, does not look in the current folder.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (AttributeError, ImportError, SyntaxError) as error:
        raise InputError(f"Cannot import {path}: {error}") from error


def hash_source(path: str, *things: Any) -> str:
    """Covers the file that `path` names, and every file that defines a class of one of the things."""
    if is_lent(path):
        return path
    classes = {kind for x in things for kind in (x if isinstance(x, type) else type(x)).__mro__}
    names = sorted({path.partition(":")[0], *(kind.__module__ for kind in classes)})
    files = [getattr(sys.modules.get(name), "__file__", None) for name in names]
    return hash_parts(hash_file(Path(file)) for file in files if file)
