"""Find the damaged files of a data set, and remember the sound ones so that a later run need not decode them."""

import json
import os
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.mirror import cache_folder
from slimgate.core.base.progress import log, track
from slimgate.core.data.dataset import Sample

_TOGETHER = 256
_THREADS = 4
_SETTLED_NANOSECONDS = 2 * 10**9  # A file that was just written may change again within one tick of its clock.

Outcome = tuple[str | None, str | None]  # The hash of a file, or the reason why it cannot be read.


class FileKind(NamedTuple):
    plural: str
    decode: Callable[[bytes], object]  # Raises a ValueError that gives the cause.
    version: str  # This names the library that decodes, in its version. Another may judge a file otherwise.


def hash_sound_files(root: str, paths: dict[Sample, str], kind: FileKind, max_damaged: float) -> dict[Sample, str]:
    outcomes = _survey(root, {sample.name: path for sample, path in paths.items()}, kind)
    if damaged := sorted(f"{name} ({fault})" for name, (_, fault) in outcomes.items() if fault):
        named = f"{len(damaged)} of {len(outcomes)} {kind.plural} of {root} cannot be read: {', '.join(damaged[:10])}"
        if len(damaged) > max_damaged * len(outcomes):
            raise InputError(f"{named}. Mend them, or raise data.max_damaged from {max_damaged:g}.")
        log.warning("%s. They are left out.", named)
    return {sample: content for sample in paths if (content := outcomes[sample.name][0])}


def _survey(root: str, paths: dict[str, str], kind: FileKind) -> dict[str, Outcome]:
    stamps, known = {name: _stamp(path) for name, path in paths.items()}, {}
    notes = f"{hash_parts([root, kind.version])[:32]}.json"
    with suppress(OSError, ValueError):  # Losing the notes costs only time.
        known = dict(json.loads((cache_folder("surveys") / notes).read_bytes()))
    outcomes: dict[str, Outcome] = {
        name: (known[name][1], None) for name in paths if known.get(name, [""])[0] == stamps[name]
    }
    if new := [name for name in paths if name not in outcomes]:
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(_THREADS) as threads:
            for start in track(range(0, len(new), _TOGETHER), f"checking {kind.plural}"):
                some = new[start : start + _TOGETHER]
                outcomes.update(
                    zip(some, threads.map(partial(_examine, kind), map(paths.__getitem__, some)), strict=True)
                )
        # A fault may pass, so only sound files are remembered.
        sound = {name: [stamps[name], content] for name, (content, _) in outcomes.items() if content and stamps[name]}
        with suppress(OSError):
            (unfinished := cache_folder("surveys") / f"{notes}.{os.getpid()}").write_text(json.dumps(known | sound))
            unfinished.replace(unfinished.with_name(notes))
    return outcomes


def _examine(kind: FileKind, path: str) -> Outcome:
    try:
        kind.decode(content := Path(path).read_bytes())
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
