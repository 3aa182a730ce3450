"""YOLO's layout: a `data.yaml` that names the classes and each split's photos, and a text of boxes for each photo."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from slimgate.core.base.errors import InputError
from slimgate.core.data.annotations.boxes import Box
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample
from slimgate.core.data.image_files import walk
from slimgate.core.data.lines import read_lines

_SPLITS = ("train", "val", "test")


def find_yolo(root: Path, others: list[str]) -> tuple[Path, dict[str, Any]] | None:
    found = {}
    for path in (root / name for name in others if name.lower().endswith((".yaml", ".yml"))):
        try:
            content = yaml.safe_load(path.read_bytes())
        except yaml.YAMLError as error:
            raise InputError(f"{path} is no YAML: {error}") from error
        if isinstance(content, dict) and "names" in content:
            found[path] = content
    if len(found) > 1:
        raise InputError(f"{root} has several of YOLO's descriptions: {', '.join(x.name for x in found)}. Give one.")
    return next(iter(found.items()), None)


def read_yolo(root: Path, path: Path, content: dict[str, Any], columns: Columns) -> dict[str, list[Sample]]:
    """The samples of each split."""
    names = content["names"]
    if not isinstance(names, dict | list):
        raise InputError(f"names in {path} must list the classes.")
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    columns.classes = {int(number): str(name) for number, name in numbered}
    parts = {}
    for split in (split for split in _SPLITS if content.get(split)):
        entries = content[split] if isinstance(content[split], list) else [content[split]]
        photos = [photo for entry in entries for photo in _photos_at(_locate(path, content, str(entry)))]
        if not photos:
            raise InputError(f"The {split} split of {path} has no photos.")
        parts[split] = [Sample(os.path.relpath(x, root), None, truth=_boxes_of(x, columns.classes)) for x in photos]
    if not any(sample.truth for samples in parts.values() for sample in samples):
        raise InputError(f"No photo of {path} has a box. Those of images/a.jpg belong in labels/a.txt.")
    return parts


def _locate(path: Path, content: dict[str, Any], entry: str) -> Path:
    """The description's own folder comes first, since its `path` is often that of another copy or machine.

    Roboflow writes ../train/images for a folder that lies beside the description.
    """
    folder = path.parent
    for place in (folder / entry.removeprefix("../"), folder / str(content.get("path") or "") / entry):
        if place.exists():
            return place
    raise InputError(f"{path} names {entry}, which is not in {folder}.")


def _photos_at(place: Path) -> Iterator[Path]:
    if place.is_dir():
        yield from (place / name for name in walk(place)["images"])
    else:
        yield from (place.parent / line.strip() for line in read_lines(place) if line.strip())


def _boxes_of(photo: Path, classes: dict[int, str]) -> tuple[str, ...]:
    """A photo that has no file of labels shows no object."""
    before, images, after = str(photo).rpartition("/images/")
    path = Path(f"{before}/labels/{after}" if images else photo).with_suffix(".txt")
    lines = enumerate(read_lines(path), start=1) if path.is_file() else ()
    return tuple(str(_box(line, f"Line {number} of {path}", classes)) for number, line in lines if line.strip())


def _box(line: str, where: str, classes: dict[int, str]) -> Box:
    try:
        number, *values = map(float, line.split())
    except ValueError as error:
        raise InputError(f"{where} holds more than numbers.") from error
    if number not in classes:
        raise InputError(f"{where} has the class {number:g}, which has no name.")
    if len(values) == 4:
        x, y, width, height = values
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0:  # An outline, whose box is meant.
        corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    else:
        raise InputError(f"{where} must hold a class and then a box's centre, width and height, or an outline.")
    return Box.checked(classes[int(number)], corners, False, where)
