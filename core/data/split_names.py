"""The names by which folders and files say which split they are."""

from collections.abc import Collection
from pathlib import Path

from slimgate.core.errors import InputError
from slimgate.core.progress import log

_VALIDATION = ("val", "valid", "validation", "dev")
SPLIT_NAMES = ("train", *_VALIDATION, "test")


def choose_splits(root: Path, found: Collection[str]) -> list[str]:
    """Those that are read, the training split first and the reporting split last. None if there are no splits."""
    if "train" not in found:
        if found and set(found) <= set(SPLIT_NAMES):
            raise InputError(f"{root} has {' and '.join(sorted(found))} but no train split.")
        return []
    validation = [name for name in _VALIDATION if name in found]
    used = [name for name in ("train", *validation[:1], "test") if name in found]
    if unused := sorted(set(found) - set(used)):
        log.warning("Not used, because only %s are read: %s.", ", ".join(used), ", ".join(unused))
    return used


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
