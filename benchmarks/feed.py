"""How many images a second the feed supplies, by the number of its workers."""

import statistics
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import psutil
import torch

from benchmarks.common import Setting
from benchmarks.page import Lines
from slimgate.core.feeding.feed import Feed

FEED = "The feed"
LEAST_GAIN = 1.7  # Two workers must be so many times as fast as one.
_BATCH, _WARM_UP, _TIMED, _ROUNDS = 64, 4, 24, 3


def measure_feed(data: Path) -> Lines:
    torch.set_num_threads(1)  # A worker has one thread too.
    # The teacher lends only its preprocessing.
    setting = Setting(data, "1k-resnet18-2x", {"device": "cpu"})
    feeds = {}
    for workers in (0, 1, 2):
        train = setting.data.train.model_copy(update={"workers": workers})
        feeds[workers] = Feed(setting.data.model_copy(update={"train": train}), setting.teacher, reread=False)
    # In turns, so that a drift of the machine's speed falls on all alike.
    rounds = [{workers: _measure(feed) for workers, feed in feeds.items()} for _ in range(_ROUNDS)]
    medians = {x: list(map(statistics.median, zip(*(one[x] for one in rounds), strict=True))) for x in feeds}
    for workers, (rate, here, there) in medians.items():
        line = {"workers": workers, "images per second": f"{rate:.0f}", "against one": f"{rate / medians[1][0]:.2f}×"}
        yield FEED, line | {"CPU per image, main": f"{here:.2f} ms", "in workers": f"{there:.2f} ms" if workers else ""}
    if (gain := medians[2][0] / medians[1][0]) < LEAST_GAIN:
        raise SystemExit(f"Two workers give {gain:.2f}× the rate of one, not {LEAST_GAIN}×. Are two cores idle?")


def _measure(feed: Feed) -> tuple[float, float, float]:
    """Images a second, and the milliseconds of CPU for each in this process and in its workers."""

    def clocks() -> tuple[float, float, float]:
        children = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
        return time.perf_counter(), time.process_time(), children

    # With batches to spare, so that the workers are as busy at the end as at the start.
    with closing(feed.read("benchmark", range(2 * (_WARM_UP + _TIMED)), _BATCH)) as batches:
        sum(map(len, islice(batches, _WARM_UP)))
        before, images = clocks(), sum(map(len, islice(batches, _TIMED)))
        seconds, here, there = (end - start for start, end in zip(before, clocks(), strict=True))
    return images / seconds, 1000 * here / images, 1000 * there / images
