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
# In Windows-1252, an accent before a closing mark, as at the end of a quoted word, may be sound UTF-8 by chance.
_MARK = rb"[\x85\x91-\x94\x96\x97\x99\xa0\xab\xae\xbb]"
_WORD_END = re.compile(rb"(?:(?<=[A-Z\xc0-\xde])[\xc0-\xde]|\xdf)%b|[\xe0-\xef]%b++(?![a-z\x80-\xbf])" % (_MARK, _MARK))
_OTHER_SCRIPT = re.compile(rb"([\x80-\xff])(?!\1)[\x80-\xff]{4}")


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
    if decoded.original_encoding == "windows-1252" and _would_be_garbled(stretch):
        return "utf-8-sig"  # Neither reading is sound, and this one lets the error name the damaged line.
    return _CODECS.get(str(decoded.original_encoding), "utf-8-sig")


def _would_be_garbled(stretch: bytes) -> bool:
    """Windows-1252 reads almost any bytes, among them any character of UTF-8 and the words of other scripts."""
    rest = _WORD_END.sub(b" ", stretch)
    return not rest.decode("utf-8", "ignore").isascii() or bool(_OTHER_SCRIPT.search(rest))


@cache
def _warn_once(path: Path) -> None:
    log.warning("%s is not UTF-8, and is read as Windows-1252.", path.name)
