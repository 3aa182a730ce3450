"""What the user sees while a stage works."""

import logging
import sys
import time
from collections.abc import Iterator
from typing import Protocol, TypeVar

from tqdm import tqdm

log = logging.getLogger("slimgate")

_WORTH_A_LINE = 10  # Seconds.

Item = TypeVar("Item", covariant=True)


class Counted(Protocol[Item]):
    def __iter__(self) -> Iterator[Item]: ...

    def __len__(self) -> int: ...


def track(items: Counted[Item], label: str) -> Iterator[Item]:
    """Iterate under a bar on a terminal; a log file gets a line at each quarter of a long loop."""
    if not log.isEnabledFor(logging.INFO):
        yield from items
    elif sys.stderr.isatty():
        yield from tqdm(items, desc=f"  {label}", leave=False, dynamic_ncols=True)
    else:
        total, start = len(items), time.monotonic()
        for done, item in enumerate(items, start=1):
            yield item
            if done * 4 // total > (done - 1) * 4 // total and time.monotonic() - start > _WORTH_A_LINE:
                log.info("%s: %d of %d", label, done, total)


def heading(text: str) -> None:
    log.info(text, extra={"heading": True})
