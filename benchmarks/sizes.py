"""Memory at ten times the data, and the time to fingerprint a large folder again."""

import io
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.common import RUNS, WORK
from benchmarks.whole_runs import measure_command
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.sources import index_data

_FILES = 100_000
# The same steps for both, and enough of them to fill the cache of decoded images.
_BRIEF = "precision=fp32 search.steps=0 refit.rounds=1 finetune.steps=200 profile.plans=4 probes.enabled=false"


def measure_sizes(data: Path) -> dict[str, Any]:
    folder, run = WORK / "sizes", RUNS["resnet18-2x"]
    shutil.rmtree(folder, ignore_errors=True)
    peaks = {}
    for copies in (1, 10):
        home = folder / str(copies)
        for path in (data / run.data).glob("*/*/*"):
            (target := home / "data" / path.parent.relative_to(data / run.data)).mkdir(parents=True, exist_ok=True)
            for copy in range(copies):
                (target / f"{copy}-{path.name}").symlink_to(path)
        keys = [f"{key}={value}" for key, value in (run.keys(data) | {"data.path": "data"}).items()]
        command = [str(Path(sys.executable).with_name("slimgate")), "run", "--set", *keys, *_BRIEF.split()]
        peaks[copies] = measure_command(command, home)[1]
    return {"peak_bytes": peaks, "files": _FILES, "seconds": _fingerprint_twice(folder / "many")}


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
        index_data(DataConfig(path=str(folder)))
        seconds.append(time.perf_counter() - start)
    shutil.rmtree(folder)
    return seconds
