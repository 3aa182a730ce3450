"""List the photos for a detector, in whichever layout their boxes are."""

from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.annotations.boxes import Box
from slimgate.core.data.annotations.coco import read_coco
from slimgate.core.data.annotations.folders import PhotoFolder, by_folder_or_list, by_split, find_files
from slimgate.core.data.annotations.voc import read_voc
from slimgate.core.data.annotations.yolo import find_yolo, read_yolo
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample


def list_object_splits(path: Path, columns: Columns) -> list[list[Sample]]:
    """`path` is a folder, or one description in it: YOLO's YAML or COCO's JSON."""
    root = path.parent if path.is_file() else path
    images, others = find_files(root, columns)
    others = [path.name] if path.is_file() else others
    if path.is_file() and root.name == "annotations" and not images:  # COCO's photos lie beside that folder.
        images = [f"../{name}" for name in find_files(root.parent, columns)[0]]
    if described := find_yolo(root, others):
        splits = by_split(root, read_yolo(root, *described, columns), columns)
    elif parts := read_coco(root, others, PhotoFolder(images), columns):
        splits = by_split(root, parts, columns)
    elif samples := read_voc(root, others, PhotoFolder(images)):
        if unlisted := sorted(set(images) - {sample.name for sample in samples}):
            log.warning("Skipped %d photos that have no XML, such as %s.", len(unlisted), root / unlisted[0])
        splits = by_folder_or_list(root, samples, others, "Main", columns)
    else:
        _refuse_unread_labels(path, images, others)
        splits = by_folder_or_list(root, [Sample(name, None) for name in images], others, "Main", columns)
    return [[_without_ignored(sample, columns) for sample in split] for split in splits]


def _refuse_unread_labels(path: Path, images: list[str], others: list[str]) -> None:
    """Going on would judge by the teacher, where the user expects their labels to."""
    known = "Boxes are read from COCO's JSON, YOLO's folders with a data.yaml, and VOC's XML."
    if path.is_file():
        raise InputError(f"{path} describes no boxes. {known}")
    if not images:
        raise InputError(f"{path} holds no photos.")
    stems = {Path(name).stem for name in images}
    tables = (name for name in others if Path(name).stem in stems or name.lower().endswith((".csv", ".jsonl")))
    if labels := next(tables, None):
        raise InputError(f"{path / labels} may hold labels. {known} To do without, list it in data.ignore.")


def _without_ignored(sample: Sample, columns: Columns) -> Sample:
    if not columns.config.ignore:
        return sample
    return sample._replace(truth=tuple(box for box in sample.truth if not columns.ignores(Box.parse(box).label)))
