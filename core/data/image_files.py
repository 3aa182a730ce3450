"""Find the images of a source by split and class: in folders, listed in tables, or in archives."""

import os
import re
from collections import defaultdict
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.base.mirror import local_path
from slimgate.core.base.progress import log
from slimgate.core.data.archives import IMAGE_SUFFIXES, is_archive, unpacked
from slimgate.core.data.classes import ModelLabels, name_classes
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample
from slimgate.core.data.image_listings import INSIDE, LIST_SUFFIXES, lists_images, read_listing
from slimgate.core.data.split_names import SPLIT_NAMES, group_by_split, is_visible, splits_of
from slimgate.core.data.tables import RARER_SUFFIXES

_NOT_TEXT = re.compile("[\udc80-\udcff]")


def locate_image(root: str, name: str) -> str:
    """Names are relative to the root or, if that is a table or an archive, to its folder."""
    folder, (outer, inside, inner) = _folder_of(local_path(root)), name.partition(INSIDE)
    if inside and is_archive(folder / outer):
        files, members = unpacked(folder / outer)
        return str(files / members[inner][0])
    return f"{folder}/{name}" if not name.startswith("/") else name


def list_image_splits(root: Path, columns: Columns) -> list[list[Sample]]:
    if root.is_file():
        if not (is_archive(root) or root.name.lower().endswith(LIST_SUFFIXES + RARER_SUFFIXES)):
            raise InputError(f"{root} is no folder of images, no table of their paths, and no tar or Parquet file.")
        columns.files = [[root.name]]
        return [read_listing(root.parent, root, columns)]
    found = walk(root)
    if columns.config.ignore:
        found = {kind: [name for name in names if not columns.ignores(name)] for kind, names in found.items()}
    if listings := _listings(root, found["images"], found["others"]):
        groups = columns.files = group_by_split(root, [path.relative_to(root).as_posix() for path in listings])
        if len(groups[0]) > 1 and len(groups) == 1 and not is_archive(listings[0]):
            raise InputError(f"{root} has several tables of images, such as {listings[0].name}. Give one as the data.")
        splits = [[sample for name in group for sample in read_listing(root, root / name, columns)] for group in groups]
        if unlisted := sorted(set(found["images"]) - {os.path.normpath(x.name) for split in splits for x in split}):
            log.warning("Skipped %d images that are not listed, such as %s.", len(unlisted), root / unlisted[0])
        return splits
    if columns.config.label_column:
        raise InputError(f"data.label_column is for tables and archives, and the classes of {root} are its folders.")
    if others := found["others"]:
        log.warning("Skipped %d files that are not images, such as %s.", len(others), root / others[0])
    columns.files = _split_folders(root, found["images"])
    return [
        [x for name in names for x in _in_folders(root, name, found["images"], columns.labels)]
        for names in columns.files
    ]


def _split_folders(root: Path, images: list[str]) -> list[list[str]]:
    """How the names of each split's images begin. Without splits, there is one with no prefix."""
    above = os.path.commonpath(images or [""])  # The splits may lie one folder down, as in train_test_split/train.
    start = len(above) + 1 if any(name.lower().startswith(f"{above}/train".lower()) for name in images) else 0
    folders = sorted({name[: name.index("/", start) + 1] for name in images if "/" in name[start:]})
    exact = [name for name in folders if name[start:-1].lower() in SPLIT_NAMES]
    # One class among others may well be called `test`, or `bullet train`.
    if not any(name[start:].lower().startswith("train") for name in exact) and exact != folders:
        if len(folders) < 2 or not all(splits_of(folders).values()):
            return [[""]]
        if any(name.count("/", start) < 2 for name in images):
            raise InputError(
                f"The folders {' and '.join(folders[:3])} of {root} look like splits, and not like classes. "
                "Name them train and test, or give the table of their labels as the data."
            )
    # Beside train/, a folder such as train_masks/ is no further part of that split.
    parts = [
        name for name, split in splits_of(folders).items() if name in exact or split not in splits_of(exact).values()
    ]
    return group_by_split(root, parts) if folders else [[""]]


def _listings(root: Path, images: list[str], others: list[str]) -> list[Path]:
    """Class folders win over a table beside them, and images over archives."""
    if len({name.rpartition("/")[0].rpartition("/")[2].lower() for name in images} - set(SPLIT_NAMES)) > 1:
        return []
    tables = [root / name for name in others if name.lower().endswith(LIST_SUFFIXES) and lists_images(root / name)]
    archives = [] if images else [root / name for name in others if is_archive(root / name)]
    return archives or tables


def _folder_of(root: Path) -> Path:
    return root.parent if root.suffix and root.is_file() else root


def walk(root: Path) -> dict[str, list[str]]:
    """Names relative to the root. Plain strings, as a Path for each of 100,000 files would take seconds."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    found = defaultdict(list)
    for folder, children, files in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        # A link to a folder above would repeat every image without end.
        children[:] = [
            name for name in children if is_visible(name) and not here.resolve().is_relative_to((here / name).resolve())
        ]
        prefix = "" if here == root else f"{here.relative_to(root).as_posix()}/"
        for name in filter(is_visible, files):
            found["images" if name[name.rfind(".") :].lower() in IMAGE_SUFFIXES else "others"].append(prefix + name)
    return {kind: sorted(found[kind]) for kind in ("images", "others")}


def _in_folders(root: Path, split: str, images: list[str], labels: ModelLabels) -> list[Sample]:
    parts = {name: name.removeprefix(split).partition("/") for name in images if name.startswith(split)}
    folders = {f"The folder {root}/{split}{first}": first for first, nested, _ in parts.values() if nested}
    classes = dict(zip(folders.values(), name_classes(folders, labels), strict=True))
    samples = [Sample(name, classes.get(first)) for name, (first, _, _) in parts.items()]
    if not samples:
        raise InputError(f"{root / split} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    if odd := next((x.name for x in samples if not x.name.isprintable() and _NOT_TEXT.search(x.name)), None):
        raise InputError(f"The name {odd!a} in {root} is not UTF-8. Rename it.")
    return samples
