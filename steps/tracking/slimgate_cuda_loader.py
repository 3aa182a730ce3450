"""Loads a version for CUDA. A copy lies in each such version, so this file imports nothing of slimgate.

MLflow's own loader does not find NVIDIA's libraries in their wheels, and then serves on the CPU.
A process imports only the first copy that it meets, so what a copy reads of MLmodel must not change.
"""

import importlib
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnxruntime
from mlflow.models import Model

_ALLOW_CPU = "SLIMGATE_ALLOW_CPU"
# It checks the provider itself, and any release of it takes a version that does not load for a broken one.
_INSPECTOR = "slimgate.steps.tracking.versions"


class Served:
    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session, self._outputs = session, [output.name for output in session.get_outputs()]

    def get_raw_model(self) -> onnxruntime.InferenceSession:
        return self._session

    def predict(self, data: dict[str, Any], params: dict[str, Any] | None = None) -> dict[str, Any]:
        """MLflow has fitted `data` to the signature."""
        return dict(zip(self._outputs, self._session.run(self._outputs, data), strict=True))


def _load_pyfunc(path: str) -> Served:
    flavor, options = Model.load(Path(path).parent).flavors["onnx"], onnxruntime.SessionOptions()
    options.intra_op_num_threads = flavor["onnx_session_options"]["intra_op_num_threads"]
    for key, value in flavor["onnx_session_options"]["extra_session_config"].items():
        options.add_session_config_entry(key, value)
    providers = {name: flavor["provider_options"].get(name, {}) for name in flavor["providers"]}
    try:
        return Served(_open(path, options, providers))
    except Exception as error:  # ONNX Runtime's errors have no other common base.
        problem = f"This model is for {next(iter(providers))}, and cannot use it here: {error}"
        if os.environ.get(_ALLOW_CPU) != "1" and _INSPECTOR not in sys.modules:
            raise RuntimeError(f"{problem}\nTo serve it on the CPU, set {_ALLOW_CPU}=1.") from error
        logging.getLogger(__name__).warning("%s\nIt runs on the CPU.", problem)
        return Served(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]))


def _open(path: str, options: Any, providers: dict[str, dict[str, str]]) -> onnxruntime.InferenceSession:
    onnxruntime.preload_dlls()
    if "TensorrtExecutionProvider" in providers:
        with suppress(ModuleNotFoundError):  # The system may have TensorRT in place of this wheel.
            importlib.import_module("tensorrt_libs")  # That loads its libraries.
    session = onnxruntime.InferenceSession(path, options, list(providers.items()), enable_fallback=False)
    if missing := [name for name in providers if name not in session.get_providers()]:
        raise RuntimeError(f"{missing[0]} did not start. Check the driver, and install the model's requirements.txt.")
    return session
