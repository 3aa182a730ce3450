"""Memory at ten times the data, and the time to fingerprint a large folder again."""

import io
import os
import shutil
import time
from pathlib import Path

from PIL import Image

from benchmarks.common import RUNS
from benchmarks.page import Lines
from benchmarks.whole_runs import new_folder, run_slimgate
from slimgate.core.base.plugins import TASKS
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.sources import index_data

_FILES = 100_000
# The same steps for both, and enough of them to fill the cache of decoded images.
_BRIEF = {"search.steps": 0, "refit.rounds": 1, "finetune.steps": 200, "profile.plans": 4, "probes.enabled": False}


def measure_sizes(data: Path) -> Lines:
    folder, run, peaks = new_folder("sizes"), RUNS["resnet18-2x"], []
    for copies in (1, 10):
        home = folder / str(copies)
        for path in (data / run.data).glob("*/*/*"):
            (target := home / "data" / path.parent.relative_to(data / run.data)).mkdir(parents=True, exist_ok=True)
            for copy in range(copies):
                (target / f"{copy}-{path.name}").symlink_to(path)
        outcome = run_slimgate(home, run.keys(data) | {"data.path": "data"} | _BRIEF)
        peaks.append(outcome.peak_bytes / 1e9)
    (small, large), (first, again) = peaks, _fingerprint_twice(folder / "many")
    line = {"peak on Imagewoof": f"{small:.2f} GB", "on ten times the files": f"{large:.2f} GB"}
    yield "Large data", line | {f"fingerprint of {_FILES:,} images": f"{first:.0f} s", "again": f"{again:.1f} s"}


def _fingerprint_twice(folder: Path) -> list[float]:
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "PNG")
    for label in range(100):
        (folder / str(label)).mkdir(parents=True)
        for number in range(_FILES // 100):
            (folder / f"{label}/{number}.png").write_bytes(image.getvalue() + os.urandom(8))
    time.sleep(3)  # Files that were just written are not remembered.
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        index_data(DataConfig(path=str(folder)), TASKS["image-classification"])
        seconds.append(time.perf_counter() - start)
    shutil.rmtree(folder)
    return seconds
