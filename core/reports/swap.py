"""Replace several files of a folder at one stroke, and touch no other.

The folder itself cannot be exchanged for a new one: it may be a mount point or someone's current folder, and it holds
the user's own files. So for a moment its files are symbolic links, which all lead through one more link, `current`:

    model.onnx -> .slimgate-swap/current/model.onnx        current -> old, and then current -> new

1. Each old file is replaced by a link that leads to the same content. A name that is new leads nowhere yet.
2. One rename points `current` at the new files.
3. Each link is replaced by the file that it leads to, or removed if it leads nowhere.

After a kill at any point, every name opens a file of one and the same set. The next swap begins with the third step.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from slimgate.core.base.progress import log

_WORK = Path(".slimgate-swap")
_OLD, _NEW, _CURRENT = _WORK / "old", _WORK / "new", _WORK / "current"
_NEXT = _WORK / "next"  # Where a file or a link is made, before a rename puts it in its place.


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """An empty folder for the new files. Other writers wait until the block has ended."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)  # Locking the folder itself leaves no lock file among the user's own.
        _settle(folder)
        (folder / _NEW).mkdir(parents=True)
        try:
            yield folder / _NEW
        finally:
            _settle(folder)
    finally:
        os.close(handle)


def swap(folder: Path, names: Sequence[str]) -> None:
    """Puts the staged files in their places.

    Call it within `staging_in`. Each of the names gets its staged file, or goes if there is none.
    """
    for path in [*(folder / _NEW).iterdir(), folder / _NEW]:
        _flush(path)
    try:
        (folder / _CURRENT).symlink_to(_OLD.name)
    except OSError as error:
        log.warning("%s takes no symbolic links (%s), so its files are replaced one by one.", folder, error.strerror)
        _replace_one_by_one(folder, names)
        return

    (folder / _OLD).mkdir()
    for name in names:
        if (folder / name).exists():
            _duplicate(folder / name, folder / _OLD / name)
    for path in (folder / _OLD, folder / _WORK):
        _flush(path)
    for name in names:
        _put_link(folder, folder / name, _CURRENT / name)
    _flush(folder)
    _put_link(folder, folder / _CURRENT, Path(_NEW.name))
    _flush(folder / _WORK)


def is_swap_link(path: Path) -> bool:
    return path.is_symlink() and path.readlink() == _CURRENT / path.name


def _settle(folder: Path) -> None:
    for link in filter(is_swap_link, list(folder.iterdir())):
        if link.exists():
            (folder / _NEXT).unlink(missing_ok=True)
            _duplicate(link, folder / _NEXT)
            (folder / _NEXT).replace(link)
        else:
            link.unlink()
    if (folder / _WORK).exists():
        _flush(folder)
        shutil.rmtree(folder / _WORK)


def _replace_one_by_one(folder: Path, names: Sequence[str]) -> None:
    """Old and new files are never mixed. The first name, which describes the others, goes last and comes first."""
    for name in reversed(names):
        (folder / name).unlink(missing_ok=True)
    for name in names:
        if (folder / _NEW / name).exists():
            (folder / _NEW / name).replace(folder / name)


def _put_link(folder: Path, place: Path, target: Path) -> None:
    (folder / _NEXT).symlink_to(target)
    (folder / _NEXT).replace(place)


def _duplicate(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source.resolve())
    except OSError:  # The file is another user's, or this file system has no hard links.
        shutil.copy2(source, target)
        _flush(target)


def _flush(path: Path) -> None:
    """Writes the path through to the disk, so that the order of the steps also holds after a power cut."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(handle)
