"""The names by which folders and files say which split they are."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log

_VALIDATION = ("val", "valid", "validation", "dev")
_SHORT = {"training": "train", "testing": "test"}
SPLIT_NAMES = ("train", *_VALIDATION, "test", *_SHORT)


def split_folders(root: Path, folders: list[str]) -> list[str]:
    """How the names of each split's files begin. Without splits, there is one with no prefix."""
    named = {_SHORT.get(name.lower(), name.lower()): name for name in folders}
    exact = bool(named) and named.keys() <= {*SPLIT_NAMES}
    if "train" not in named and len(folders) > 1 and all(map(split_of, folders)) and not exact:
        raise InputError(
            f"The folders {' and '.join(sorted(folders)[:3])} of {root} look like splits, and not like classes. "
            "Name them train and test, or give the table of their labels as the data."
        )
    # One class among others may well be called `test`.
    splits = _choose(root, named) if "train" in named or exact else []
    return [f"{named[name]}/" for name in splits] or [""]


def group_by_split(root: Path, files: list[Path]) -> list[list[Path]]:
    """By a word in each file's path."""
    named = defaultdict(list)
    for path in files:
        relative = path.relative_to(root).as_posix()
        named[split_of(relative) or relative].append(path)
    return [files] if named.keys().isdisjoint(SPLIT_NAMES) else [named[name] for name in _choose(root, named)]


def used_splits(source: str, names: list[str]) -> list[str]:
    named = {_SHORT.get(name.lower(), name.lower()): name for name in names}
    return [named[name] for name in _choose(source, named)]


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def split_of(name: str) -> str | None:
    return next((_SHORT.get(word, word) for word in re.findall(r"[a-z]+", name.lower()) if word in SPLIT_NAMES), None)


def _choose(root: Path | str, found: Collection[str]) -> list[str]:
    """Those that are read, the training split first and the reporting split last."""
    if "train" not in found:
        raise InputError(f"{root} has {' and '.join(sorted(found)[:5])} but no train split.")
    validation = [name for name in _VALIDATION if name in found]
    used = [name for name in ("train", *validation[:1], "test") if name in found]
    if unused := sorted(set(found) - set(used)):
        log.warning("Not used, because only %s are read: %s.", ", ".join(used), ", ".join(unused))
    return used
