"""Find the images of a source by split and class: in folders, listed in tables, or in archives."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from slimgate.core.data.archives import IMAGE_SUFFIXES, is_archive, label_of, unpacked
from slimgate.core.data.column_names import USUAL_IMAGES, USUAL_LABELS, simplify
from slimgate.core.data.columns import as_label, cell
from slimgate.core.data.dataset import Sample
from slimgate.core.data.split_names import SPLIT_NAMES, choose_splits, group_by_split, is_visible
from slimgate.core.data.tables import read_table
from slimgate.core.errors import InputError
from slimgate.core.mirror import local_path
from slimgate.core.progress import log
from slimgate.core.recipe import DataConfig

_LIST_SUFFIXES = (".csv", ".tsv", ".jsonl")
_NOT_TEXT = re.compile("[\udc80-\udcff]")
_INSIDE = "::"  # Between an archive and the name of an image in it.


def locate_image(root: str, name: str) -> str:
    """Names are relative to the root or, if that is a table or an archive, to its folder."""
    folder, (outer, inside, inner) = _folder_of(local_path(root)), name.partition(_INSIDE)
    if inside and is_archive(folder / outer):
        files, members = unpacked(folder / outer)
        return str(files / members[inner][0])
    return f"{folder}/{name}" if not name.startswith("/") else name


def list_image_splits(root: Path, config: DataConfig) -> list[list[Sample]]:
    if root.is_file():
        if not (is_archive(root) or root.suffix.lower() in _LIST_SUFFIXES):
            raise InputError(f"{root} is no folder of images, no table of their paths, and no tar or Parquet file.")
        return [_read_listing(root.parent, root, config)]
    named = {child.name.lower(): child for child in root.iterdir() if child.is_dir() and is_visible(child.name)}
    tables = [x for x in sorted(root.iterdir()) if x.suffix.lower() in _LIST_SUFFIXES and is_visible(x.name)]
    found = _walk(root)
    # Class folders win over a table beside them. To use the table, give it as the data.
    in_classes = (
        len({name.rpartition("/")[0].rpartition("/")[2].lower() for name in found["images"]} - set(SPLIT_NAMES)) > 1
    )
    listings = [] if in_classes else [table for table in tables if _lists_images(table)]
    if not found["images"]:
        listings = listings or [root / name for name in found["others"] if is_archive(root / name)]
    if listings:
        return [
            [x for path in group for x in _read_listing(root, path, config)] for group in group_by_split(root, listings)
        ]
    if config.label_column:
        raise InputError(f"data.label_column is for tables and archives, and the classes of {root} are its folders.")
    if found["others"]:
        log.warning(
            "Skipped %d files that are not images, such as %s.", len(found["others"]), root / found["others"][0]
        )
    splits = [f"{named[name].name}/" for name in choose_splits(root, named)] or [""]
    return [_in_folders(root, split, found["images"]) for split in splits]


def _folder_of(root: Path) -> Path:
    return root.parent if root.suffix and root.is_file() else root


def _walk(root: Path) -> dict[str, list[str]]:
    """Names relative to the root. Plain strings, as a Path for each of 100,000 files would take seconds."""
    found = defaultdict(list)
    for folder, children, files in os.walk(root, followlinks=True):
        here = Path(folder)
        # A link to a folder above would repeat every image without end.
        children[:] = [
            name for name in children if is_visible(name) and not here.resolve().is_relative_to((here / name).resolve())
        ]
        prefix = "" if here == root else f"{here.relative_to(root).as_posix()}/"
        for name in filter(is_visible, files):
            found["images" if name[name.rfind(".") :].lower() in IMAGE_SUFFIXES else "others"].append(prefix + name)
    return {kind: sorted(found[kind]) for kind in ("images", "others")}


def _in_folders(root: Path, split: str, images: list[str]) -> list[Sample]:
    parts = ((name, name.removeprefix(split).partition("/")) for name in images if name.startswith(split))
    # macOS spells an accent as two characters, and other systems as one.
    samples = [
        Sample(name, unicodedata.normalize("NFC", first) if nested else None) for name, (first, nested, _) in parts
    ]
    if not samples:
        raise InputError(f"{root / split} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    if odd := next((x.name for x in samples if not x.name.isprintable() and _NOT_TEXT.search(x.name)), None):
        raise InputError(f"The name {odd!a} in {root} is not UTF-8. Rename it.")
    return samples


def _lists_images(table: Path) -> bool:
    """Folders of images often have other tables beside them."""
    with table.open("rb") as file:
        opening = file.read(2**16).replace(b"\0", b"").lower()
    return any(suffix.encode() in opening for suffix in IMAGE_SUFFIXES)


def _read_listing(root: Path, path: Path, config: DataConfig) -> list[Sample]:
    if is_archive(path):
        prefix = path.relative_to(root).as_posix() + _INSIDE
        labels = {name: label_of(fields, config.label_column) for name, (_, fields) in unpacked(path)[1].items()}
        samples = [Sample(prefix + name, None if x is None else as_label(str(x))) for name, x in labels.items()]
    else:
        samples = _read_paths(path, config)
    if not samples:
        raise InputError(f"{path} holds no images.")
    if config.label_column and all(sample.label is None for sample in samples):
        raise InputError(f"data.label_column is {config.label_column}, which {path} does not have.")
    return samples


def _read_paths(path: Path, config: DataConfig) -> list[Sample]:
    table, samples = read_table(path), []
    spelled = {simplify(column): column for row in table.values() for column in row}
    image = next((spelled[name] for name in USUAL_IMAGES if name in spelled), None)
    if image is None:
        raise InputError(f"{path} has no column of image paths. Call it path. Its first row names {list(spelled)}.")
    wanted = [simplify(config.label_column)] if config.label_column else USUAL_LABELS
    label = next((spelled[name] for name in wanted if name in spelled), None)
    if label is None and len(spelled) > 1 and not config.label_column:
        log.warning("%s is read without labels. If a column holds them, name it in data.label_column.", path.name)
    for place, row in table.items():
        name, where = cell(row, image, f"{path}, {place}").strip().replace("\\", "/"), f"{path}, {place}"
        if not (path.parent / name).is_file():
            raise InputError(f"{where}: there is no file {path.parent / name}.")
        if label and not (text := cell(row, label, where).strip()):
            raise InputError(f"{where}: the column {label} is empty.")
        samples.append(Sample(name, as_label(text) if label else None))
    return samples
