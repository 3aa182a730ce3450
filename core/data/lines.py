"""The lines of a text file, which may be of any size, and compressed."""

import gzip
import re
import zlib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log

LONGEST_LINE = 2**25  # A longer one comes in pieces.
_BLOCK = 2**23
_UNDECODED = re.compile("[\0\udc80-\udcff]")  # Python's surrogateescape turns a bad byte into one of these.
_CODECS = {"windows-1252": "cp1252", "utf-16le": "utf-16", "utf-16be": "utf-16"}
# What Windows-1252 makes of the accents, quotes and emoji of UTF-8, and of a word in another script.
_GARBLED = re.compile(r"[ÂÃÄÅ][^\0-\x7fÀ-ÿ]|â€|ðŸ|([^\0-\x7f])(?!\1)[^\0-\x7f]{4}")


def kind_of(path: Path) -> str:
    """Its suffix, before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_lines(path: Path) -> Iterator[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            encoding = _encoding(file)
        if encoding == "cp1252":
            _warn_once(path)
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE), ""), start=1):
                if _UNDECODED.search(line):
                    fault = "holds NUL, as UTF-16 without its mark does" if "\0" in line else "is damaged or not UTF-8"
                    raise InputError(f"{path}, line {number} {fault}. Save the file as UTF-8 text.")
                yield line
    except (EOFError, OSError, UnicodeError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _encoding(file: Any) -> str:
    """The first stretch that is not ASCII decides. It ends with its line, so that no character is cut."""
    # UTF-16, which has NUL bytes, is cut between characters already.
    blocks = (x if b"\0" in x else x + file.readline(_BLOCK) for x in iter(partial(file.read, _BLOCK), b""))
    stretch = next((block for block in blocks if not block.isascii()), b" ")
    decoded = UnicodeDammit(stretch, user_encodings=["utf-8", "windows-1252"])
    if decoded.original_encoding == "windows-1252" and _GARBLED.search(decoded.unicode_markup or ""):
        return "utf-8-sig"  # Neither reading is sound, and this one lets the error name the damaged line.
    return _CODECS.get(str(decoded.original_encoding), "utf-8-sig")


@cache
def _warn_once(path: Path) -> None:
    log.warning("%s is not UTF-8, and is read as Windows-1252.", path.name)
