"""Keep an even sample of more rows than a run needs, in bounded memory."""

import heapq
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from slimgate.core.base.progress import log

_Row = TypeVar("_Row")

CHARACTERS_A_ROW = 500  # This is an average. Longer rows leave room for fewer.
_LEAST_CHARACTERS = 2**25
_DRAWS = 2**32
_GOLDEN = 0x9E3779B9  # Its multiples lie evenly, whatever stretch or period of the rows is taken.
_OF_EACH_CLASS, _MOST_CLASSES = 5, 2000


def thinned(
    path: Path | None,
    rows: Iterable[_Row],
    most: int,
    size_of: Callable[[_Row], int],
    class_of: Callable[[_Row], str] | None = None,
    group_of: Callable[[_Row], str] | None = None,
) -> list[_Row]:
    """Takes an even sample of the rows, in their order and the same on every machine.

    Each class keeps its first rows, and a group stays together.
    """
    kept: list[tuple[int, int, int, _Row]] = []  # A heap, whose top has the highest draw.
    room, bar, seen, number = max(most * CHARACTERS_A_ROW, _LEAST_CHARACTERS), _DRAWS, Counter[str](), 0
    classes = min(_MOST_CLASSES, most // (2 * _OF_EACH_CLASS))
    for number, row in enumerate(rows, start=1):
        draw = (zlib.crc32(group_of(row).encode(errors="replace")) if group_of else number) * _GOLDEN % _DRAWS
        if class_of and len(seen) < classes and seen[name := class_of(row)] < _OF_EACH_CLASS:
            seen[name] += 1
            draw -= _DRAWS
        if draw < bar:
            heapq.heappush(kept, (-draw, number, size := size_of(row), row))
            room -= size
            while len(kept) > most or (room < 0 and len(kept) > 1):
                highest, _, size, _ = heapq.heappop(kept)
                bar, room = -highest, room + size
    if group_of and any(-entry[0] < bar for entry in kept):
        kept = [entry for entry in kept if -entry[0] < bar]  # The last group has lost some rows.
    if path and len(kept) < number:
        log.warning(
            "%s has %s rows or passages, of which an even sample of %s is used. data.max_rows allows more.",
            *(path.name, f"{number:,}", f"{len(kept):,}"),
        )
    return [row for *_, row in sorted(kept, key=lambda entry: entry[1])]
