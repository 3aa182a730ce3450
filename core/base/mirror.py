"""Local copies of data and models that lie in S3."""

import functools
import json
import os
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from slimgate.core.base.downloads import download_failure
from slimgate.core.base.errors import InputError, needs_extra
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.progress import log, track

S3 = "s3://"
_FETCHED_TOGETHER = 256


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "slimgate", name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def fresh_path(location: str) -> Path:
    """Gives the `local_path`, after fetching whatever has changed in S3 since the last call."""
    local_path.cache_clear()
    return local_path(location)


@functools.cache
def local_path(location: str) -> Path:
    if not location.startswith(S3):
        return Path(location).expanduser()
    with needs_extra("cluster"):
        import s3fs
        from botocore.exceptions import (
            NoCredentialsError,
            ParamValidationError,
            PartialCredentialsError,
            ProfileNotFound,
        )
    try:
        return _mirror(s3fs.S3FileSystem(use_listings_cache=False), location.removeprefix(S3).strip("/"))
    except Exception as error:  # Those of s3fs, botocore and aiohttp have no other common base.
        setup = NoCredentialsError, PartialCredentialsError, ProfileNotFound
        mistakes = InputError, FileNotFoundError, ParamValidationError, *setup
        raise download_failure(f"Cannot read {location}", error, mistakes) from error


def _mirror(store: Any, prefix: str) -> Path:
    """Fetches only the objects that have changed. The copy keeps the last part of the name, suffix included."""
    home = cache_folder("s3") / hash_parts([os.environ.get("AWS_ENDPOINT_URL", ""), prefix])[:32]
    files, index, parent = home / "files", home / "index.json", prefix[: prefix.rfind("/") + 1]
    wanted = {
        key.removeprefix(parent): f"{found.get('ETag')} {found['size']}"
        for key, found in store.find(prefix, detail=True).items()
        if not key.endswith("/")
    }
    if not wanted:
        raise InputError("nothing lies there.")
    if odd := [name for name in wanted if {"", ".", ".."} & set(name.split("/"))]:
        raise InputError(f"{odd[0]} cannot be the name of a file.")

    with FileLock(home.with_suffix(".lock")):
        held = json.loads(index.read_text()) if index.exists() else {}
        for path in [path for path in files.rglob("*") if path.is_file()]:
            if path.relative_to(files).as_posix() not in wanted:
                path.unlink()
        for path in sorted(files.rglob("*/"), reverse=True):
            if not any(path.iterdir()):
                path.rmdir()
        missing = [name for name, tag in wanted.items() if held.get(name) != tag or not (files / name).is_file()]
        if missing:
            log.info("Fetching %d files from %s%s.", len(missing), S3, prefix)
        for start in track(range(0, len(missing), _FETCHED_TOGETHER), "fetching"):
            _fetch(store, parent, missing[start : start + _FETCHED_TOGETHER], home)
        index.with_suffix(".partial").write_text(json.dumps(wanted))
        index.with_suffix(".partial").replace(index)
    return files / prefix.removeprefix(parent)


def _fetch(store: Any, parent: str, names: list[str], home: Path) -> None:
    """Downloads into another folder first, so that a reader never sees half a file."""
    staging = home / "staging"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    store.get([parent + name for name in names], [str(staging / str(number)) for number in range(len(names))])
    for number, name in enumerate(names):
        (home / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / str(number)).replace(home / "files" / name)
