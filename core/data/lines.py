"""The lines of a text file, which may be of any size, and compressed."""

import gzip
import io
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log

LONGEST_CELL = 2**24
_BLOCK = 2**23
_CODECS = {"utf-8": "utf-8", "windows-1252": "cp1252", "utf-16le": "utf-16", "utf-16be": "utf-16"}


def kind_of(path: Path) -> str:
    """Its suffix, before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def read_lines(path: Path, quiet: bool = False) -> Iterator[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            codec = _codec(path, file, quiet)
            file.seek(0)
            file.seek(3 * (file.read(3) == BOM_UTF8))
            yield from iter(partial(io.TextIOWrapper(file, codec).readline, 2 * LONGEST_CELL), "")
    except UnicodeError as error:
        raise InputError(f"{path} is damaged or not UTF-8. Save it as UTF-8 text.") from error
    except (EOFError, OSError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _codec(path: Path, file: Any, quiet: bool) -> str:
    """By the first stretch that is not plain ASCII. It ends with its line, so that no character is cut."""
    blocks = (x if b"\0" in x else x + file.readline(_BLOCK) for x in iter(partial(file.read, _BLOCK), b""))
    decoded = UnicodeDammit(
        next((x for x in blocks if not x.isascii() or b"\0" in x), b" "), user_encodings=[*_CODECS][:2]
    )
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if text and ("\0" in text or encoding not in _CODECS or decoded.contains_replacement_characters):
        fault = "holds NUL bytes, as UTF-16 without its mark does" if "\0" in text else "is damaged or not UTF-8"
        raise InputError(f"{path} {fault}. Save it as UTF-8 text.")
    if encoding == "windows-1252" and not quiet:
        line = next((line for line in text.splitlines() if not line.isascii()), "")
        log.warning("%s is not sound UTF-8, and is read as Windows-1252, which gives: %.60s", path.name, line)
    return _CODECS.get(encoding, "utf-8")
