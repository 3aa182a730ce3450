"""A model in OpenVINO, with the calls of a session of ONNX Runtime."""

import sys
import threading
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np


def library() -> Any:
    # Its import would start to send statistics. Without this module it uses a stand-in that does nothing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


@cache
def shared_core() -> Any:
    """The process has one, and keeps it.

    Each core installs a stack for signals, and puts back the one before it when it goes. If two go in the order in
    which they came, a freed stack is put back, and the next signal crashes the process.
    """
    return library().Core()


def has_bf16() -> bool:
    return "BF16" in shared_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Session:
    def __init__(self, path: str | Path, precision: str, threads: int) -> None:
        if precision == "bf16" and not has_bf16():
            raise RuntimeError("This model is for a CPU with bf16 instructions, and this one has none.")
        settings = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
        # Left to itself, it takes bf16 wherever the CPU has that.
        settings |= {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32"}  # type: ignore[dict-item]
        self._model = shared_core().compile_model(str(path), "CPU", settings)
        self._request, self._lock = self._model.create_infer_request(), threading.Lock()

    def get_inputs(self) -> list[SimpleNamespace]:
        return list(map(_described, self._model.inputs))

    def get_outputs(self) -> list[SimpleNamespace]:
        return list(map(_described, self._model.outputs))

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def run(self, _: None, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        with self._lock:  # A server calls from several threads.
            return list(self._request.infer(arrays, share_inputs=True).values())


def _described(port: Any) -> SimpleNamespace:
    shape = [size.get_length() if size.is_static else None for size in port.get_partial_shape()]
    return SimpleNamespace(name=port.get_any_name(), shape=shape)
