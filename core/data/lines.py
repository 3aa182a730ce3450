"""The lines of a text file, which may be of any size, and compressed."""

import gzip
import re
import zlib
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log

LONGEST_LINE = 2**25  # A longer one comes in pieces.
_BLOCK = 2**23
_UNDECODED = re.compile("[\0\udc80-\udcff]")  # Python's surrogateescape turns a bad byte into one of these.
# Accents, typeset punctuation, emoji and other scripts. Windows-1252 does not spell these in UTF-8 by chance.
_SURELY_UTF_8 = re.compile("[\xa0-\u017f\u2000-\u20ff\U0001f000-\U0001ffff]|[\u0370-\ud7ff]{2}")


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
    blocks = (block + file.readline(_BLOCK) for block in iter(partial(file.read, _BLOCK), b""))
    stretch = next((block for block in blocks if not block.isascii()), b"")
    if stretch.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return "utf-16"
    text = stretch.decode(errors="surrogateescape")
    bad, in_runs = (len("".join(re.findall(f"[\udc80-\udcff]{{{least},}}", text))) for least in (1, 4))
    # Whole words of bad bytes are of another script, which is refused rather than garbled.
    is_western = bad > 2 * in_runs and not stretch.startswith(BOM_UTF8) and not _SURELY_UTF_8.search(text)
    return "cp1252" if is_western else "utf-8-sig"


@cache
def _warn_once(path: Path) -> None:
    log.warning("%s is not UTF-8, and is read as Windows-1252.", path.name)
