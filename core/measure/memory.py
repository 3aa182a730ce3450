"""Peak memory of serving a bundle, measured in a new process whose allocators hold nothing yet."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil

from slimgate.core.base.process_memory import OUT_OF_MEMORY, peak_bytes, reset_peak
from slimgate.core.config.recipe import Workload
from slimgate.core.models.model_file import GgufFile
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.runtime import find_runtime

_CALLS = 3


def peak_memory(bundle_folder: Path, workload: Workload, example: dict[str, np.ndarray]) -> int:
    """Bytes that loading and running the model add, in the memory of the workload's device."""
    # -P keeps the user's own modules in the current folder from hiding installed ones.
    command = [sys.executable, "-P", "-m", __name__, str(bundle_folder), workload.model_dump_json()]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "example.npz")
        np.savez(path, allow_pickle=False, **example)
        result = subprocess.run([*command, str(path)], capture_output=True, text=True, check=False)
    if result.returncode == -signal.SIGKILL or (result.returncode and OUT_OF_MEMORY.search(result.stderr)):
        raise MemoryError(f"The model runs out of memory on {workload}.")
    if result.returncode:
        raise RuntimeError(f"Measuring memory failed:\n{result.stderr}")
    return int(result.stdout.split()[-1])


def _measure(folder: Path, workload: Workload, example: dict[str, np.ndarray]) -> int:
    runtime = find_runtime(workload.runtime)
    manifest = json.loads((folder / "manifest.json").read_bytes())
    # It stands in for a bundle, whose class would import PyTorch.
    model: Any = SimpleNamespace(
        onnx=OnnxFile.of_bundle(folder, manifest),
        gguf=GgufFile(folder),
        precision=manifest["precision"],
        spec=SimpleNamespace(portable_preprocessing=lambda: manifest["preprocessing"]),
    )
    if runtime.runs_module:
        from slimgate.core.models.bundle import Bundle  # The import is here because it takes seconds.

        model = Bundle.open(folder)
    if workload.device == "cpu":
        growth = _watch_host()
    else:
        growth = _watch_torch_allocator() if runtime.runs_module else _watch_card()
    runner = runtime.runner(model, workload, example)
    for _ in range(_CALLS):
        runner.run()
    runner.synchronize()
    return max(0, growth())


def _watch_torch_allocator() -> Callable[[], int]:
    import torch

    return torch.cuda.max_memory_reserved


def _watch_card() -> Callable[[], int]:
    """ONNX Runtime does not tell what it holds, so this also counts what other processes take meanwhile."""
    import torch

    # It keeps what it has allocated, so the memory in use afterwards is the peak.
    free_before = torch.cuda.mem_get_info()[0]
    return lambda: free_before - torch.cuda.mem_get_info()[0]


def _watch_host() -> Callable[[], int]:
    before = psutil.Process().memory_info().rss
    reset_peak()
    return lambda: peak_bytes() - before


if __name__ == "__main__":
    print(_measure(Path(sys.argv[1]), Workload.model_validate_json(sys.argv[2]), dict(np.load(sys.argv[3]))))
