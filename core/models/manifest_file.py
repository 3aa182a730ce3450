"""A bundle's manifest as plain JSON, and the check of its files. A server reads these with no PyTorch."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_file

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
_REQUIRED = {"architecture", "files", "precision"}


def read_manifest_json(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a readable manifest: {error}") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has format version {version}; this slimgate reads up to version {FORMAT_VERSION}.")
    if missing := sorted(_REQUIRED - content.keys()):
        raise InputError(f"{path} is not a readable manifest: it has no {missing[0]}.")
    return content


def check_hashes(folder: Path, hashes: Mapping[str, str], names: Iterable[str]) -> None:
    """Checks those of the files that the manifest lists."""
    for name in (name for name in names if name in hashes):
        if not (folder / name).is_file() or hash_file(folder / name) != hashes[name]:
            raise InputError(f"{folder / name} is missing, or is not the file that the manifest lists.")
