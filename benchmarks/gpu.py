"""Run the GPU recipes, and time each result in every way that this machine offers. It needs no ZenML or MLflow."""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.page import Page, table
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
_HEADER = ("recipe", "timed by", "precision", "teacher", "student", "speed-up", "nodes on the CPU", "quality", "time")


def measure(name: str, data: Path, settings: dict[str, Any]) -> Iterator[list[str]]:
    recipe = load_recipe(name, {"data.path": str(data / _DATA[name])} | settings)
    keys = flatten(recipe.model_dump(exclude_unset=True))

    def row(way: str, timing: Any) -> list[str]:
        medians = [f"{model.median_ms:.3g} ms" for model in (timing.teacher, timing.student)]
        fallen = str(len(timing.execution.cpu_nodes)) if timing.execution else ""
        return [name, way, report.precision, *medians, f"{timing.speedup:.2f}×", fallen]

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        report = compress(recipe.model.id, recipe.data.path, out=folder, settings=keys).report
        minutes = f"{(time.perf_counter() - start) / 60:.1f} min" + ("" if report.target_met else ", missed")
        yield [*row("ONNX Runtime", report), f"{report.quality}, drop {report.drop:.1f}", minutes]
        for way, changes in _OTHER_WAYS.items():
            try:
                yield [*row(way, benchmark_stored(Path(folder), changes)), "", ""]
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
        rows = list(measure(name, arguments.data, dict.fromkeys(("search.gpus", "finetune.gpus"), arguments.gpus)))
        print(figures := table(_HEADER, rows))
        Page().set_section(name, f"On {arguments.gpus} × {torch.cuda.get_device_name()}.\n\n{figures}")


if __name__ == "__main__":
    main()
