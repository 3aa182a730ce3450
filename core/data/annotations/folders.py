"""Find the photos of a folder by their names, and tell which split each belongs to."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from slimgate.core.base.errors import InputError
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample
from slimgate.core.data.image_files import walk
from slimgate.core.data.lines import read_lines
from slimgate.core.data.split_names import group_by_split, split_of

_VOC_SPLITS = ("train", "val", "test")


class PhotoFolder:
    """Names are relative to the root."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_stem = defaultdict(list)
        for name in names:
            self._by_stem[PurePosixPath(name).stem].append(name)

    def has(self, stem: str) -> bool:
        return stem in self._by_stem

    def nearest(self, stem: str, hint: str, where: str) -> str:
        """Splits often repeat the same stems, so the photo whose path has most in common with `hint` is meant."""
        if not (names := self._by_stem.get(stem)):
            raise InputError(f"{where} is for the photo {stem}, which is not in the data.")
        parts, split = set(PurePosixPath(hint).parts), split_of(hint)

        def likeness(name: str) -> tuple[bool, int]:
            return split_of(split_folder(name)) == split, len(parts.intersection(PurePosixPath(name).parts))

        best, *others = sorted(names, key=likeness, reverse=True)
        if others and likeness(others[0]) == likeness(best):
            raise InputError(f"{where} may be for {best} or for {others[0]}. Remove one, or list it in data.ignore.")
        return best


def find_files(root: Path, columns: Columns) -> tuple[list[str], list[str]]:
    """The images under the root and its other files, without those that `data.ignore` lists."""
    found = walk(root)
    images, others = ([name for name in found[kind] if not columns.ignores(name)] for kind in ("images", "others"))
    return images, others


def split_folder(name: str) -> str:
    """The first folder of this path that names a split, or else nothing."""
    return next((folder for folder in PurePosixPath(name).parts[:-1] if split_of(folder)), "")


def by_split(root: Path, parts: dict[str, list[Sample]], columns: Columns) -> list[list[Sample]]:
    """`parts` has the samples of each file or folder, whose name may tell its split."""
    groups = group_by_split(root, sorted(parts)) if len(parts) > 1 else [list(parts)]
    columns.files = [[name for name in group if name] for group in groups]
    return [[sample for name in group for sample in parts[name]] for group in groups]


def by_folder_or_list(
    root: Path, samples: list[Sample], others: list[str], lists: str, columns: Columns
) -> list[list[Sample]]:
    """Splits the samples by VOC's lists in `ImageSets/{lists}`, or else by the folders that the photos lie in."""
    endings = tuple(f"ImageSets/{lists}/{split}.txt" for split in _VOC_SPLITS)
    parts = defaultdict(list)
    if files := [name for name in others if name.endswith(endings)]:
        by_stem = {PurePosixPath(sample.name).stem: sample for sample in samples}
        for name in files:
            stems = (line.strip() for line in read_lines(root / name))
            # VOC lists its test photos, and keeps their labels secret.
            if listed := [by_stem[stem] for stem in stems if stem in by_stem]:
                parts[name] = listed
    for sample in () if parts else samples:
        parts[split_folder(sample.name)].append(sample)
    return by_split(root, parts, columns)
