"""Open the images of a data set, and find those that are damaged."""

import json
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL
from PIL import Image

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.mirror import cache_folder
from slimgate.core.base.progress import log, track
from slimgate.core.data.dataset import Sample
from slimgate.core.data.digits import DIGITS, read_digit
from slimgate.core.data.image_files import locate_image
from slimgate.core.serving.pixels import decode, has_16_bits

_TOGETHER = 256
_THREADS = 4
_TRIED_FOR_DEPTH = 500
_SETTLED_NANOSECONDS = 2 * 10**9  # A file that was just written may change again within one tick of its clock.

Outcome = tuple[str | None, str | None]  # The hash of an image, or the reason why it cannot be read.


def read_image_file(root: str, name: str) -> bytes:
    return read_digit(name) if root == DIGITS else Path(locate_image(root, name)).read_bytes()


def open_image(root: str, name: str, bit_depth: int = 16) -> Image.Image:
    try:
        return decode(read_image_file(root, name), bit_depth)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name} of {root}: {getattr(error, 'strerror', None) or error}.") from error


def find_bit_depth(root: str, samples: list[Sample]) -> int:
    """Cameras and scanners put 10, 12 or 14 bits into 16. One dark image says nothing, so the brightest decides."""
    names = [x.name for x in samples if not x.name.lower().endswith((".jpg", ".jpeg"))] if root != DIGITS else []
    peaks = []
    for name in names[:: len(names) // _TRIED_FOR_DEPTH + 1]:
        with warnings.catch_warnings(action="ignore"), Image.open(locate_image(root, name)) as image:
            peaks += [int(np.asarray(image).max())] if has_16_bits(image, image.format) else []
    depth = next((bits for bits in (8, 10, 12, 14) if peaks and max(peaks) < 2**bits), 16)
    if depth < 16:
        log.warning("The 16-bit images reach only %d, so they are read as %d-bit data.", max(peaks), depth)
    return depth


def hash_images(root: str, samples: list[Sample], max_damaged: float) -> dict[Sample, str]:
    """Of those that can be read."""
    outcomes = _survey(root, [sample.name for sample in samples])
    if damaged := sorted(f"{name} ({fault})" for name, (_, fault) in outcomes.items() if fault):
        named = f"{len(damaged)} of {len(outcomes)} images of {root} cannot be read: {', '.join(damaged[:10])}"
        if len(damaged) > max_damaged * len(outcomes):
            raise InputError(f"{named}. Mend them, or raise data.max_damaged from {max_damaged:g}.")
        log.warning("%s. They are left out.", named)
    return {sample: content for sample in samples if (content := outcomes[sample.name][0])}


def _survey(root: str, names: list[str]) -> dict[str, Outcome]:
    if root == DIGITS:
        return {name: (hash_parts([read_digit(name)]), None) for name in names}
    paths = {name: locate_image(root, name) for name in names}
    stamps, known = {name: _stamp(path) for name, path in paths.items()}, {}
    notes = f"{hash_parts([root, PIL.__version__])[:32]}.json"
    with suppress(OSError, ValueError):  # Losing the notes costs only time.
        known = dict(json.loads((cache_folder("surveys") / notes).read_bytes()))
    outcomes: dict[str, Outcome] = {
        name: (known[name][1], None) for name in names if known.get(name, [""])[0] == stamps[name]
    }
    if new := [name for name in names if name not in outcomes]:
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(_THREADS) as threads:
            for start in track(range(0, len(new), _TOGETHER), "checking images"):
                some = new[start : start + _TOGETHER]
                outcomes.update(zip(some, threads.map(_examine, map(paths.__getitem__, some)), strict=True))
        # A fault may pass, so only sound images are remembered.
        sound = {name: [stamps[name], content] for name, (content, _) in outcomes.items() if content and stamps[name]}
        with suppress(OSError):
            (unfinished := cache_folder("surveys") / f"{notes}.{os.getpid()}").write_text(json.dumps(known | sound))
            unfinished.replace(unfinished.with_name(notes))
    return outcomes


def _examine(path: str) -> Outcome:
    try:
        decode(content := Path(path).read_bytes())
    except (OSError, ValueError) as error:
        return None, getattr(error, "strerror", None) or str(error)
    return hash_parts([content]), None


def _stamp(path: str) -> str | None:
    """The time of the last change cannot be set back, as that of the last write can."""
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116  A Path for each file would double the time.
        if time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS:
            return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    return None
