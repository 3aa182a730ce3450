"""Replace some files of a folder as one, and keep all others."""

import ctypes
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from slimgate.core.base.progress import log

_STAGING = ".slimgate-unfinished"
_CURRENT_FOLDER, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE.


def replace_files(folder: Path, names: Sequence[str], write: Callable[[Path], None]) -> None:
    """`write` puts some of `names` in an empty folder. The rest of `names` are removed.

    A new folder takes the place of the old in one system call. Where that cannot be, the files move in the order of
    `names`, once all are written.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    inside, beside = folder / _STAGING, folder.parent / f".{folder.name}{_STAGING}"
    with _locked(folder.parent):
        for left_by_a_crash in (inside, beside):
            _clear(left_by_a_crash, folder, names)
        staging = beside if _can_swap(folder) else inside
        staging.mkdir()
        try:
            write(staging)
            for path in staging.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            if not folder.exists():
                staging.rename(folder)
            elif staging == inside or not _swap(staging, folder, names):
                log.info("%s cannot be swapped as a whole, so its files are replaced one by one.", folder)
                if staging == beside:  # Which may lie across a bind mount.
                    staging = Path(shutil.move(beside, inside))
                _move_each(staging, folder, names)
        finally:
            _clear(staging, folder, names)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """On the folder itself, which leaves no lock file among the user's own."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def _can_swap(folder: Path) -> bool:
    if not folder.exists():
        return True
    movable = os.access(folder.parent, os.W_OK) and not folder.is_mount() and folder != Path.cwd()
    return movable and not any(path.is_dir() and not path.is_symlink() for path in folder.iterdir())


def _swap(staging: Path, folder: Path, names: Sequence[str]) -> bool:
    try:
        for path in folder.iterdir():
            if path.name not in names:
                os.link(path, staging / path.name, follow_symlinks=False)
        owner = folder.stat()
        os.chown(staging, owner.st_uid, owner.st_gid)
        shutil.copystat(folder, staging)
        exchange = ctypes.CDLL(None).renameat2
    except (OSError, AttributeError):
        return False
    return bool(exchange(_CURRENT_FOLDER, bytes(staging), _CURRENT_FOLDER, bytes(folder), _EXCHANGE) == 0)


def _move_each(staging: Path, folder: Path, names: Sequence[str]) -> None:
    written = [name for name in names if (staging / name).exists()]
    for name in set(names) - set(written):
        (folder / name).unlink(missing_ok=True)
    for name in written:
        (staging / name).replace(folder / name)


def _clear(staging: Path, folder: Path, names: Sequence[str]) -> None:
    """After a swap this is the old folder, and somebody may have written to it in the last moment."""
    if not staging.is_dir():
        return
    for path in staging.iterdir():
        home = folder / path.name
        # safetensors writes through a hidden file, which a crash leaves behind.
        foreign = path.name not in names and not path.name.startswith(".tmp") and folder.exists()
        if foreign and (not os.path.lexists(home) or path.lstat().st_mtime_ns > home.lstat().st_mtime_ns):
            path.replace(home)
        else:
            path.unlink()
    staging.rmdir()
