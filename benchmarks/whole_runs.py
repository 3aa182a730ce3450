"""The command line with default settings, each time in a new workspace."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.common import IMAGE_SIZE, RESNET18, RESNET50, WORK
from benchmarks.independent import independent_speedup

# Teacher, speed-up and precision. A speed-up of 1 prunes nothing.
RUNS = {
    "resnet18-2x": (RESNET18, 2, "fp32"),
    "resnet18-4x": (RESNET18, 4, "auto"),
    "resnet18-int8": (RESNET18, 1, "int8"),
    "resnet50-2x": (RESNET50, 2, "fp32"),
}


def whole_run(name: str, data: Path) -> dict[str, Any]:
    model, speedup, precision = RUNS[name]
    folder = WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    flags = f"--model {model} --speedup {speedup} --precision {precision} --set workload.image_size={IMAGE_SIZE}"
    command = [str(Path(sys.executable).with_name("slimgate")), "run", "--data", str(data), *flags.split()]
    seconds, peak_bytes = _measure(command, folder)
    report = json.loads((folder / "out" / "report.json").read_text())
    return {
        "teacher": model,
        "report": report,
        "seconds": seconds,
        "peak_bytes": peak_bytes,
        "cached_seconds": _measure(command, folder)[0],
        "independent_speedup": independent_speedup(model, (folder / "out" / "model.onnx").read_bytes()),
    }


def _measure(command: list[str], folder: Path) -> tuple[float, int]:
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        raise RuntimeError(f"{' '.join(command)} failed.")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
