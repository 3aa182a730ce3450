"""Run the GPU recipes, and time each result in every way that this machine offers. It needs no ZenML or MLflow."""

import argparse
import logging
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from benchmarks.page import Cells, Lines
from benchmarks.results import record
from slimgate.core import InputError, compress
from slimgate.core.config.settings import flatten
from slimgate.core.run.recheck import benchmark_stored
from slimgate.pipelines import load_recipe

_DATA = {"resnet50-gpu": "imagewoof", "vit-gpu": "imagewoof", "llama-gpu": "wikitext2"}
_OTHER_WAYS: dict[str, dict[str, Any]] = {
    "CUDA graphs": {"workload.cuda_graphs": True},
    "TensorRT": {"workload.tensorrt": True},
    "PyTorch": {"workload.runtime": "pytorch"},
}


def measure(name: str, data: Path, gpus: int) -> Lines:
    recipe = load_recipe(name, {"data.path": str(data / _DATA[name]), "search.gpus": gpus, "finetune.gpus": gpus})
    keys = flatten(recipe.model_dump(exclude_unset=True))

    def line(way: str, timing: Any) -> Cells:
        cells = {"GPU": f"{gpus} × {torch.cuda.get_device_name()}", "timed by": way, "precision": report.precision}
        cells |= {role: f"{getattr(timing, role).median_ms:.3g} ms" for role in ("teacher", "student")}
        fallen = len(timing.execution.cpu_nodes) if timing.execution else ""
        return cells | {"speed-up": f"{timing.speedup:.2f}×", "nodes on the CPU": fallen}

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        report = compress(recipe.model.id, recipe.data.path, out=folder, settings=keys).report
        minutes = f"{(time.perf_counter() - start) / 60:.1f} min" + ("" if report.target_met else ", missed")
        yield (
            name,
            line("ONNX Runtime", report) | {"quality": f"{report.quality}, drop {report.drop:.1f}", "time": minutes},
        )
        for way, changes in _OTHER_WAYS.items():
            try:
                yield name, line(way, benchmark_stored(Path(folder), changes))
            except InputError as refusal:
                print(f"Skipped {way}: {refusal}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=_DATA, default=list(_DATA), help="default: all")
    parser.add_argument("--gpus", type=int, default=1, help="for the search and the fine-tune")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("Skipped: PyTorch finds no CUDA device on this machine.")
        return
    warnings.simplefilter("ignore")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("slimgate").setLevel(logging.INFO)
    for name in arguments.only:
        record(name, measure(name, arguments.data, arguments.gpus))


if __name__ == "__main__":
    main()
