"""The names by which folders and files say which split they are."""

import re
from collections import defaultdict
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


def group_by_split(root: Path, files: list[Path]) -> list[list[Path]]:
    """By a word in each file's path."""
    named = defaultdict(list)
    for path in files:
        relative = path.relative_to(root).as_posix()
        words = re.findall(r"[a-z]+", relative.lower())
        named[next((word for word in words if word in SPLIT_NAMES), relative)].append(path)
    return [named[name] for name in choose_splits(root, named)] or [files]
