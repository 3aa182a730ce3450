"""List the photos for a segmenter, each with its mask: a PNG whose values or palette indices are the classes."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.progress import log
from slimgate.core.data.annotations.boxes import annotated_size
from slimgate.core.data.annotations.folders import PhotoFolder, by_folder_or_list, find_files
from slimgate.core.data.column_names import words_of
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample
from slimgate.core.data.image_files import locate_image
from slimgate.core.data.lines import read_lines

_MASK_FOLDER = re.compile(
    r"\b(masks?|labels?|annotations?|gt|ann|trimaps?|(train|val|test)?annot|segmentation class|ground ?truth)\b"
)
_PHOTO_FOLDER = re.compile(r"\b(images?|imgs?|photos?)\b")
_MASK_ENDING = re.compile(r"(?i)[_.-](mask|label|seg|gt)$")
_CLASS_FILES = ("classes.txt", "class_names.txt", "labels.txt")
_LOOKED_AT, _FEW_VALUES = 50, 24  # So many PNGs are opened, to see if one has too few values for a photo.
_WHITE, _THREADS = 255, 4


def list_mask_splits(root: Path, columns: Columns) -> list[list[Sample]]:
    """A sample's truth is the name of its mask and a hash of that."""
    if root.is_file():
        raise InputError(f"{root} is a file. Give the folder that holds the photos and their masks.")
    images, others = find_files(root, columns)
    # Beside each mask of classes, VOC has one of single objects.
    images = [name for name in images if "SegmentationObject/" not in name]
    masks = [name for name in images if _is_mask(name)]
    if not (photos := sorted(set(images) - set(masks))):
        raise InputError(
            f"{root} holds no photos" + (", but only masks. Give a folder that has both." if masks else ".")
        )
    if not masks:
        _refuse_unread_masks(root, photos)
        return by_folder_or_list(root, [Sample(name, None) for name in photos], others, "Segmentation", columns)

    pairs = _pair(root, PhotoFolder(photos), masks)
    if unlisted := sorted(set(photos) - pairs.keys()):
        log.warning("Skipped %d photos that have no mask, such as %s.", len(unlisted), root / unlisted[0])
    with ThreadPoolExecutor(_THREADS) as threads:
        digests, values = zip(*threads.map(partial(_examine, root), pairs.items()), strict=True)
    columns.classes = _name_values(root, set().union(*values), others, columns)
    samples = [Sample(photo, None, truth=(pairs[photo], x)) for photo, x in zip(pairs, digests, strict=True)]
    return by_folder_or_list(root, samples, others, "Segmentation", columns)


def read_mask(root: str, name: str) -> np.ndarray:
    return _decode(Path(locate_image(root, name)))[1]


def _is_mask(name: str) -> bool:
    path = PurePosixPath(name)
    # The innermost folder that says either decides, as `images_and_masks/images` holds photos.
    for words in (" ".join(words_of(folder)) for folder in reversed(path.parts[:-1])):
        if _MASK_FOLDER.search(words) and not _PHOTO_FOLDER.search(words):
            return True
        if _PHOTO_FOLDER.search(words):
            break
    return bool(_MASK_ENDING.search(path.stem))


def _refuse_unread_masks(root: Path, photos: list[str]) -> None:
    """Going on would take them for photos, and judge by the teacher where the user expects the masks to."""
    lossless = [name for name in photos if name.lower().endswith(".png")]
    for name in lossless[:: len(lossless) // _LOOKED_AT + 1]:
        # A damaged photo is named later, with all the others.
        has_few_values = False
        with suppress(OSError, SyntaxError, ValueError), Image.open(root / name) as image:
            has_few_values = image.mode in ("1", "L", "P") and len(image.getcolors(_FEW_VALUES) or ()) > 1
        if has_few_values:
            raise InputError(
                f"{root / name} looks like a mask. Put masks into a folder named masks, under the names of their "
                "photos, and give a folder that holds both. To do without them, list them in data.ignore."
            )


def _pair(root: Path, photos: PhotoFolder, masks: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for mask in masks:
        stem = PurePosixPath(mask).stem
        photo = photos.nearest(stem if photos.has(stem) else _MASK_ENDING.sub("", stem), mask, str(root / mask))
        if pairs.setdefault(photo, mask) != mask:
            raise InputError(f"{photo} in {root} has two masks, {pairs[photo]} and {mask}. List one in data.ignore.")
    return dict(sorted(pairs.items()))


def _examine(root: Path, pair: tuple[str, str]) -> tuple[str, set[int]]:
    photo, mask = (root / name for name in pair)
    content, values = _decode(mask)
    annotated_size(photo, (values.shape[1], values.shape[0]), str(mask))
    return hash_parts([content])[:12], set(np.flatnonzero(np.bincount(values.ravel())).tolist())


def _decode(path: Path) -> tuple[bytes, np.ndarray]:
    try:
        image = Image.open(io.BytesIO(content := path.read_bytes()))
        values = np.asarray(image)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"The mask {path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
    if image.format == "JPEG":
        raise InputError(f"The mask {path} is a JPEG, which blurs its classes. Save masks as PNG.")
    if values.ndim == 3:
        colours = values[..., : 1 if image.mode == "LA" else 3]
        if (colours != colours[..., :1]).any():
            raise InputError(f"The mask {path} has colours. Save its classes as grey values, or with a palette.")
        values = colours[..., 0]
    return content, values.astype(np.uint16)


def _name_values(root: Path, values: set[int], others: list[str], columns: Columns) -> dict[int, str]:
    """Names the values that stand for a class. Without a file of names, each is named by its number."""
    files = [name for name in others if PurePosixPath(name).name.lower() in _CLASS_FILES]
    names = [line.strip() for line in read_lines(root / files[0]) if line.strip()] if files else []
    ignore_value = columns.config.ignore_value
    if ignore_value == "auto" and values == {0, _WHITE}:  # With white ignored, these would show only one class.
        numbers = {0: 0, _WHITE: 1}
    else:
        ignored = _WHITE if ignore_value == "auto" else ignore_value
        numbers = {value: value for value in sorted({*values, *range(len(names))} - {ignored})}
    if names and (unnamed := [value for value, number in numbers.items() if number >= len(names)]):
        raise InputError(
            f"The masks of {root} hold the value {unnamed[0]}, and {files[0]} names only {len(names)} classes, from 0. "
            "If that value marks pixels to ignore, set data.ignore_value."
        )
    classes = {value: names[number] if names else str(number) for value, number in numbers.items()}
    return {value: name for value, name in classes.items() if not columns.ignores(name)}
