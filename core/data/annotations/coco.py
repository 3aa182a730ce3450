"""COCO's JSON, with one file for each split."""

import json
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.data.annotations.boxes import Box, annotated_size
from slimgate.core.data.annotations.folders import PhotoFolder
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample

_OTHER_KINDS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")  # They come in one download.


def read_coco(root: Path, others: list[str], photos: PhotoFolder, columns: Columns) -> dict[str, list[Sample]]:
    """The samples of each file that is in this format."""
    parts = {}
    for name in others:
        if not name.lower().endswith(".json") or PurePosixPath(name).name.startswith(_OTHER_KINDS):
            continue
        try:
            content = json.loads((root / name).read_bytes())
        except ValueError as error:
            raise InputError(f"{root / name} is no JSON: {error}. Mend it, or list it in data.ignore.") from error
        if not (isinstance(content, dict) and content.keys() >= {"images", "annotations"}):
            continue
        try:
            parts[name] = _samples(root, name, content, photos, columns)
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"{root / name} lacks the key or the id {error}, which COCO's format needs.") from error
        except (TypeError, ValueError) as error:
            raise InputError(f"{root / name} is not in COCO's format: {error}.") from error
    return parts


def _samples(root: Path, name: str, content: dict[str, Any], photos: PhotoFolder, columns: Columns) -> list[Sample]:
    where, labels = str(root / name), {category["id"]: str(category["name"]) for category in content["categories"]}
    # Each file may number its classes anew, and the training split's numbers are the ones that a model has learnt.
    if not columns.classes or "train" in name.lower():
        columns.classes = {int(number): label for number, label in labels.items()}
    by_image = defaultdict(list)
    for annotation in content["annotations"]:
        by_image[annotation["image_id"]].append(annotation)

    samples = []
    for image in content["images"]:
        file = PurePosixPath(image["file_name"].replace("\\", "/"))
        photo = photos.nearest(file.stem, f"{name}/{file}", where)
        # A file that was converted from XML or a table may hold its numbers as text.
        stated = float(image.get("width") or 0), float(image.get("height") or 0)
        width, height = annotated_size(root / photo, stated, where)
        boxes = []
        for annotation in by_image.pop(image["id"], ()):
            left, top, across, down = map(float, annotation["bbox"])
            corners = left / width, top / height, (left + across) / width, (top + down) / height
            label, is_crowd = labels[annotation["category_id"]], bool(int(annotation.get("iscrowd") or 0))
            boxes.append(Box.checked(label, corners, is_crowd, f"{where}, for {file},"))
        samples.append(Sample(photo, None, truth=tuple(map(str, boxes))))
    if by_image:
        raise InputError(f"{where} has boxes for the image {next(iter(by_image))!r}, which it does not list.")
    return samples
