"""What the user sees while a stage works."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from tqdm import tqdm

from slimgate.core.base.secrets import redact


def _without_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


log = logging.getLogger("slimgate")
log.addFilter(_without_secrets)

_WORTH_A_LINE = 10  # Seconds.

Item = TypeVar("Item", covariant=True)


class Counted(Protocol[Item]):
    def __iter__(self) -> Iterator[Item]: ...

    def __len__(self) -> int: ...


def track(items: Counted[Item], label: str) -> Iterator[Item]:
    """A bar on a terminal, and in a log file a line at each quarter of a long loop. The length may change."""
    if not log.isEnabledFor(logging.INFO):
        yield from items
    elif sys.stderr.isatty():
        with tqdm(total=len(items), desc=f"  {label}", leave=False, dynamic_ncols=True) as bar:
            for item in items:
                yield item
                bar.total = len(items)
                bar.update()
    else:
        quarters, start = 0, time.monotonic()
        for done, item in enumerate(items, start=1):
            yield item
            before, quarters = quarters, max(quarters, done * 4 // len(items))
            spent = time.monotonic() - start
            if quarters > before and spent > _WORTH_A_LINE and done < len(items):
                left = tqdm.format_interval(spent * (len(items) - done) / done)
                log.info("%s: %d of %d, about %s left", label, done, len(items), left)


@contextmanager
def quiet(level: int = logging.WARNING) -> Iterator[None]:
    """Silences libraries that give advice through the root logger, which ZenML prints."""
    disabled = logging.root.manager.disable
    logging.disable(level)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


def heading(text: str) -> None:
    log.info(text, extra={"heading": True})
