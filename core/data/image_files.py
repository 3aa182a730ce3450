"""Find the images of a folder, by split and class."""

import os
from pathlib import Path

from slimgate.core.data.dataset import Sample
from slimgate.core.data.digits import DIGITS, read_digit
from slimgate.core.data.split_names import choose_splits, is_visible
from slimgate.core.errors import InputError
from slimgate.core.mirror import local_path
from slimgate.core.progress import log

_IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})


def read_image(root: str, name: str) -> bytes:
    if root == DIGITS:
        return read_digit(name)
    try:
        return (local_path(root) / name).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {root}/{name}: {error.strerror}.") from error


def list_image_splits(root: Path) -> list[list[Sample]]:
    if not root.is_dir():
        raise InputError(f"The data folder {root} is a file, and this model takes a folder of images.")
    named = {child.name.lower(): child for child in root.iterdir() if child.is_dir() and is_visible(child.name)}
    return [_list_images(root, named[name]) for name in choose_splits(root, named)] or [_list_images(root, root)]


def _list_images(root: Path, split: Path) -> list[Sample]:
    samples, others = [], []
    for folder, children, files in os.walk(split, followlinks=True):
        here = Path(folder)
        # A link to a folder above would repeat every image without end.
        children[:] = [
            name for name in children if is_visible(name) and not here.resolve().is_relative_to((here / name).resolve())
        ]
        label = None if here == split else here.relative_to(split).parts[0]
        for path in (here / name for name in files if is_visible(name)):
            if path.suffix.lower() in _IMAGE_SUFFIXES:
                samples.append(Sample(path.relative_to(root).as_posix(), label))
            else:
                others.append(path)
    if not samples:
        raise InputError(f"{split} holds no images ({', '.join(sorted(_IMAGE_SUFFIXES))}).")
    if others:
        log.warning("Skipped %d files that are not images, such as %s.", len(others), min(others))
    return sorted(samples, key=lambda sample: sample.name)
