"""WebDataset shards and Hugging Face's Parquet files. Training reads at random, so each is unpacked once."""

import functools
import json
import shutil
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from filelock import FileLock

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.mirror import cache_folder
from slimgate.core.base.progress import log
from slimgate.core.data.split_names import is_visible
from slimgate.core.data.tables import parquet_rows

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".parquet")
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
_FIELDS = "fields.json"

# This maps an image's name in the archive to its unpacked file, and to the values that go with it.
Members = dict[str, tuple[str, dict[str, object]]]


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def unpacked(archive: Path) -> tuple[Path, Members]:
    status = archive.stat()
    return _unpacked(archive, f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}")


@functools.cache
def _unpacked(archive: Path, stamp: str) -> tuple[Path, Members]:
    home = cache_folder("unpacked") / hash_parts([str(archive.resolve())])[:32]
    with FileLock(home.with_suffix(".lock")):
        if not (home / stamp).exists():
            shutil.rmtree(home, ignore_errors=True)  # What the file held before.
            (files := home / "partial").mkdir(parents=True)
            try:
                members = (_unpack_parquet if archive.suffix.lower() == ".parquet" else _unpack_tar)(archive, files)
            except (EOFError, KeyError, OSError, tarfile.TarError, zlib.error) as error:
                raise InputError(f"Cannot read {archive}: {str(error).splitlines()[0]}") from error
            (files / _FIELDS).write_text(json.dumps(members, default=str))
            files.rename(home / stamp)
        return home / stamp, json.loads((home / stamp / _FIELDS).read_bytes())


def _unpack_tar(archive: Path, folder: Path) -> Members:
    """Files with one name up to the first dot are one sample. They are stored by number, whatever their names."""
    images, fields = dict[str, tuple[str, str]](), defaultdict[str, dict[str, object]](dict)
    for name, content in _tar_files(archive):
        key, suffix = str(name.with_name(name.name.partition(".")[0])), name.suffix.lower()
        try:
            if suffix in IMAGE_SUFFIXES:
                if key in images:
                    raise ValueError("its sample has an image already")
                images[key] = str(name), str(len(images))
                (folder / images[key][1]).write_bytes(content)
            elif suffix == ".json":
                fields[key] |= json.loads(content)
            elif suffix == ".cls":
                fields[key]["cls"] = content.decode().strip()
        except (TypeError, ValueError) as error:
            raise InputError(f"{archive}, {name}: {error}.") from error
    if fields.keys().isdisjoint(images) and len({PurePosixPath(key).parent for key in images}) > 1:
        raise InputError(f"{archive} holds folders of images, and no labels as in WebDataset. Unpack it.")
    if lone := sorted(fields.keys() - images.keys()):
        log.warning(
            "Skipped %d samples of %s that have no image of a known kind, such as %s.", len(lone), archive.name, lone[0]
        )
    return {name: (number, fields[key]) for key, (name, number) in images.items()}


def _tar_files(archive: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    """A link gives the member that it points to."""
    with tarfile.open(archive, "r:*") as tar:
        for member in tar:
            name = PurePosixPath(member.name.lstrip("/"))
            if not member.isdir() and all(map(is_visible, name.parts)) and (file := tar.extractfile(member)):
                yield name, file.read()
        # tarfile takes a file that was cut between two members for a whole one.
        tar.fileobj.seek(tar.offset)
        if len(tar.fileobj.read(tarfile.BLOCKSIZE)) < tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it is cut short")


def _unpack_parquet(archive: Path, folder: Path) -> Members:
    members: Members = {}
    for number, row in enumerate(parquet_rows(archive), start=1):
        images = [column for column, value in row.items() if isinstance(value, dict) and "bytes" in value]
        if len(images) > 1:
            raise InputError(f"{archive} must have one column of images, not {len(images)}.")
        (folder / str(number)).write_bytes((images and row.pop(images[0])["bytes"]) or b"")
        members[f"row {number}"] = str(number), {x: value for x, value in row.items() if not isinstance(value, bytes)}
    if not any(file.stat().st_size for file in folder.iterdir()):
        raise InputError(f"{archive} must have one column of images, as Hugging Face writes it.")
    return members
