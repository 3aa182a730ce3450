"""ONNX Runtime on CPU and CUDA."""

import numpy as np
import onnxruntime

from slimgate.core.errors import InputError
from slimgate.core.recipe import Workload

INPUT, OUTPUT = "images", "logits"
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_ERRORS_ONLY = 3


def open_session(onnx: bytes, device: str, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERRORS_ONLY
    # An idle session would otherwise spin, and take cores from the one being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider = PROVIDERS[device]
    unavailable = f"ONNX Runtime cannot use {provider} on this machine."
    if provider not in onnxruntime.get_available_providers():
        raise InputError(unavailable)
    if device == "cuda":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(onnx, options, providers=[provider])
    # The GPU wheel lists CUDA on any machine, and runs on the CPU when CUDA fails to start.
    if session.get_providers()[0] != provider:
        raise InputError(unavailable)
    session.disable_fallback()
    return session


class OnnxRunner:
    def __init__(self, onnx: bytes, workload: Workload, example: np.ndarray) -> None:
        self._session = open_session(onnx, workload.device, workload.threads)
        self._input = onnxruntime.OrtValue.ortvalue_from_numpy(example, workload.device, 0)
        self._binding = self._session.io_binding()
        self._binding.bind_ortvalue_input(INPUT, self._input)
        self._binding.bind_output(OUTPUT, workload.device)

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)

    def synchronize(self) -> None:
        self._binding.synchronize_outputs()
