"""Find the images of a data source, split them and fingerprint them."""

import itertools
import os
from collections import defaultdict
from pathlib import Path

from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.digits import DIGITS, list_digits, read_digit
from slimgate.core.errors import InputError
from slimgate.core.hashing import hash_parts
from slimgate.core.progress import log
from slimgate.core.recipe import DataConfig

_IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})
_VALIDATION_NAMES = ("val", "valid", "validation", "dev")
_REPORTING_SHARE = 0.2
_MOST_HELD_OUT = 1000


def index_data(config: DataConfig) -> tuple[Split, Split, Split]:
    """The training, held-out and reporting splits."""
    if config.path == DIGITS:
        root, splits = DIGITS, [list_digits()]
    else:
        folder = Path(config.path).expanduser().resolve()
        root, splits = str(folder), _list_splits(folder)

    train, *rest = splits
    _check_labels(train, list(itertools.chain(*rest)), root)
    if rest:
        reporting = rest.pop()
    else:
        train, reporting = _set_aside(train, _REPORTING_SHARE)
    if rest:
        holdout = rest.pop()
    else:
        train, holdout = _set_aside(train, min(config.holdout, _MOST_HELD_OUT / len(train)))
    if not holdout or not reporting:
        raise InputError(f"{root} has too few images to set some aside; give at least three of a class.")

    return _fingerprint(root, train), _fingerprint(root, holdout), _fingerprint(root, reporting)


def read_sample(root: str, name: str) -> bytes:
    if root == DIGITS:
        return read_digit(name)
    try:
        return Path(root, name).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {Path(root, name)}: {error.strerror}.") from error


def _list_splits(root: Path) -> list[list[Sample]]:
    """The training split first, and the reporting split last."""
    if not root.is_dir():
        raise InputError(f"The data folder {root} " + ("is a file." if root.exists() else "does not exist."))
    named = {child.name.lower(): child for child in root.iterdir() if child.is_dir() and _visible(child.name)}
    validation = [name for name in _VALIDATION_NAMES if name in named]
    if "train" not in named:
        if named and set(named) <= {*_VALIDATION_NAMES, "test"}:
            raise InputError(f"{root} has {' and '.join(sorted(named))} but no train folder.")
        return [_list_images(root, root)]
    used = [name for name in ("train", *validation[:1], "test") if name in named]
    if unused := sorted(set(named) - set(used)):
        log.warning("Not used, because only %s are read: %s.", ", ".join(used), ", ".join(unused))
    return [_list_images(root, named[name]) for name in used]


def _list_images(root: Path, split: Path) -> list[Sample]:
    samples, others = [], []
    for folder, children, files in os.walk(split, followlinks=True):
        here = Path(folder)
        # A link to a folder above would repeat every image without end.
        children[:] = [
            name for name in children if _visible(name) and not here.resolve().is_relative_to((here / name).resolve())
        ]
        label = None if here == split else here.relative_to(split).parts[0]
        for path in (here / name for name in files if _visible(name)):
            if path.suffix.lower() in _IMAGE_SUFFIXES:
                samples.append(Sample(path.relative_to(root).as_posix(), label))
            else:
                others.append(path)
    if not samples:
        raise InputError(f"{split} holds no images ({', '.join(sorted(_IMAGE_SUFFIXES))}).")
    if others:
        log.warning("Skipped %d files that are not images, such as %s.", len(others), min(others))
    return sorted(samples, key=lambda sample: sample.name)


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _check_labels(train: list[Sample], others: list[Sample], root: str) -> None:
    loose = [name for name, label in train + others if label is None]
    if loose and len(loose) < len(train) + len(others):
        raise InputError(
            f"{root} mixes class folders with images that have no class, such as {loose[0]}. "
            "Put every image in a class folder, or none."
        )
    if unseen := {label for _, label in others} - {label for _, label in train}:
        raise InputError(f"The train folder of {root} has no images of: {', '.join(sorted(map(str, unseen)))}.")


def _set_aside(samples: list[Sample], share: float) -> tuple[list[Sample], list[Sample]]:
    """A stratified split by the hash of each name, so that new files move few of the old ones."""
    by_label = defaultdict(list)
    for sample in samples:
        by_label[sample.label].append(sample)
    aside: set[Sample] = set()
    for group in by_label.values():
        count = min(max(1, round(share * len(group))), len(group) - 1)
        aside.update(sorted(group, key=lambda sample: hash_parts([sample.name]))[:count])
    return [sample for sample in samples if sample not in aside], [sample for sample in samples if sample in aside]


def _fingerprint(root: str, samples: list[Sample]) -> Split:
    parts = (hash_parts([name, label or "", read_sample(root, name)]) for name, label in samples)
    return Split(root=root, samples=samples, digest=hash_parts(parts))
