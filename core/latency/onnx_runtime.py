"""ONNX Runtime on CPU and CUDA."""

import numpy as np
import onnxruntime

from slimgate.core.errors import InputError
from slimgate.core.recipe import Workload

OUTPUT = "logits"
PAST, PRESENT = "past_key_values", "present"  # How the names of a language model's cache begin.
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


def with_blank_cache(session: onnxruntime.InferenceSession, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For a language model, adds a cache of zeros for the tokens that the mask has beyond the ids."""
    past = [tensor for tensor in session.get_inputs() if tensor.name.startswith(PAST)]
    if not past:
        return arrays
    ids, mask = arrays.values()
    batch, length = len(ids), mask.shape[1] - ids.shape[1]
    return arrays | {x.name: np.zeros((batch, x.shape[1], length, x.shape[3]), np.float32) for x in past}


class OnnxRunner:
    def __init__(self, onnx: bytes, workload: Workload, example: dict[str, np.ndarray]) -> None:
        self._session = open_session(onnx, workload.device, workload.threads)
        self._inputs = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(array, workload.device, 0)
            for name, array in with_blank_cache(self._session, example).items()
        }
        self._binding = self._session.io_binding()
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for output in self._session.get_outputs():
            self._binding.bind_output(output.name, workload.device)

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)

    def synchronize(self) -> None:
        self._binding.synchronize_outputs()
