"""Loads a version for MLflow. A copy lies in each, with one of `core/serving`, which is all that it may import."""

import functools
import importlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mlflow.onnx
import onnxruntime
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.pyfunc import PyFuncModel

from slimgate.core.serving import bodies, llama_cpp, open_vino
from slimgate.core.serving.graphs import MAIN, file_of, further_graphs
from slimgate.core.serving.opening import open_served
from slimgate.core.serving.requests import BadRequest

_ALLOW_CPU = "SLIMGATE_ALLOW_CPU"
# It checks the provider itself, and any release of it takes a version that does not load for a broken one.
_INSPECTOR = "slimgate.steps.tracking.versions"
_SERVER = "mlflow.pyfunc.scoring_server"
_TIMEOUT, _USUAL_SECONDS, _PATIENT_SECONDS = "MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT", "60", "3600"


class PyfuncModel:
    def __init__(self, path: str) -> None:
        folder = Path(path).parent
        described = Model.load(folder)
        self._model_id = described.model_id
        if flavor := described.flavors.get("gguf"):
            self._tensors, further = _Tensors(llama_cpp.Session(path, flavor["threads"])), {}
        else:
            flavor = described.flavors["onnx"]
            self._tensors, further = _for_tensors(path, flavor), _further_graphs(folder, flavor)
        self._names = set(described.get_input_schema().input_names())
        self._served = open_served(folder, {MAIN: self.get_raw_model(), **further}, flavor["batch_size"])

    def get_raw_model(self) -> Any:
        return self._tensors.get_raw_model()

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """MLflow has fitted `data` to the signature."""
        with _as_bad_request():
            if self._served and isinstance(data, Mapping):
                self._served.check_tensors(data)
            return self._tensors.predict(data)

    def answer_if_raw(self, data: Any, params: dict[str, Any] | None) -> list[dict[str, Any]] | None:
        if self._served is None or bodies.are_tensors(data, self._names):
            return None
        with _as_bad_request():
            return self._served.predict(data, params)

    def answer_body_if_raw(self, content: bytes | str, content_type: str | None) -> str | None:
        """Gives the JSON of the response."""
        kind = bodies.media_type(content_type)
        if self._served is None or kind not in (bodies.CSV, bodies.JSON):
            return None
        with _as_bad_request():
            if kind == bodies.CSV:
                body = bodies.read_csv(content, self._served.fields[0])
            else:
                document = bodies.read_json(content)
                if not bodies.is_wrapped(document):  # MLflow also takes a chat's keys with nothing around them.
                    return None
                body = bodies.unwrap(document)
        answers = self.answer_if_raw(*body)
        return json.dumps({"predictions": answers, "version": f"models:/{self._model_id}"}) if answers else None


@contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        raise MlflowException.invalid_parameter_value(str(error)) from error


def _load_pyfunc(path: str) -> PyfuncModel:
    _let_raw_requests_pass()
    if server := sys.modules.get(_SERVER):
        _let_raw_bodies_pass(server)
        # MLflow's server sets this itself, and reads it after loading. A long generation takes more than a minute.
        if os.environ.get(_TIMEOUT) == _USUAL_SECONDS:
            os.environ[_TIMEOUT] = _PATIENT_SECONDS
    return PyfuncModel(path)


def _let_raw_bodies_pass(server: Any) -> None:
    """MLflow's server would cast a text to the type of the model's tokens, and read the text 007 as a number."""
    if hasattr(usual := server.invocations, "passes_raw_bodies"):
        return

    @functools.wraps(usual)
    def invocations(data: Any, content_type: str, model: Any, input_schema: Any) -> Any:
        answer = getattr(model._model_impl, "answer_body_if_raw", None)
        if answer and (response := answer(data, content_type)):
            return server.InvocationsResponse(response, 200, bodies.JSON)
        return usual(data, content_type, model, input_schema)

    vars(invocations)["passes_raw_bodies"] = True
    server.invocations = invocations


def _let_raw_requests_pass() -> None:
    """A signature has room for tensors or for raw inputs, and MLflow refuses all that does not fit it.

    A process may hold the copies of several releases, so the two names that are looked up here must not change.
    """
    if hasattr(usual := PyFuncModel.predict, "passes_raw_requests"):
        return

    @functools.wraps(usual)
    def predict(self: Any, data: Any, params: dict[str, Any] | None = None) -> Any:
        answer = getattr(self._model_impl, "answer_if_raw", None)
        return (answer and answer(data, params)) or usual(self, data, params)

    vars(predict)["passes_raw_requests"] = True
    PyFuncModel.predict = predict  # type: ignore[method-assign]


class _Tensors:
    def __init__(self, session: Any) -> None:
        self._session, self._outputs = session, [output.name for output in session.get_outputs()]

    def get_raw_model(self) -> Any:
        return self._session

    def predict(self, data: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._outputs, self._session.run(None, data), strict=False))  # llama.cpp keeps its cache.


def _for_tensors(path: str, flavor: dict[str, Any]) -> Any:
    if flavor["runtime"] == "openvino":
        precision = json.loads(Path(path).with_name("manifest.json").read_bytes())["precision"]
        # slimgate lists, returns to and contests versions from any machine.
        is_inspected = _INSPECTOR in sys.modules and not open_vino.has_bf16()
        threads = flavor["onnx_session_options"]["intra_op_num_threads"]
        return _Tensors(open_vino.Session(path, "fp32" if is_inspected else precision, threads))
    return _Tensors(_on_gpu(path, flavor)) if "provider_options" in flavor else mlflow.onnx._load_pyfunc(path)


def _further_graphs(folder: Path, flavor: dict[str, Any]) -> dict[str, onnxruntime.InferenceSession]:
    """MLflow knows only of the main one."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = flavor["onnx_session_options"]["intra_op_num_threads"]
    # An encoder's idle threads would otherwise spin, and take the cores from its decoder.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    names = further_graphs(json.loads((folder / "manifest.json").read_bytes()))
    return {x: onnxruntime.InferenceSession(folder / file_of(x), options, ["CPUExecutionProvider"]) for x in names}


def _on_gpu(path: str, flavor: dict[str, Any]) -> onnxruntime.InferenceSession:
    """MLflow's own loader does not find NVIDIA's libraries in their wheels, and then serves on the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = flavor["onnx_session_options"]["intra_op_num_threads"]
    for key, value in flavor["onnx_session_options"]["extra_session_config"].items():
        options.add_session_config_entry(key, value)
    providers = {name: flavor["provider_options"].get(name, {}) for name in flavor["providers"]}
    try:
        return _open(path, options, providers)
    except Exception as error:  # ONNX Runtime's errors have no other common base.
        problem = f"This model is for {next(iter(providers))}, and cannot use it here: {error}"
        if os.environ.get(_ALLOW_CPU) != "1" and _INSPECTOR not in sys.modules:
            raise RuntimeError(f"{problem}\nTo serve it on the CPU, set {_ALLOW_CPU}=1.") from error
        logging.getLogger(__name__).warning("%s\nIt runs on the CPU.", problem)
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _open(path: str, options: Any, providers: dict[str, dict[str, str]]) -> onnxruntime.InferenceSession:
    onnxruntime.preload_dlls()
    if "TensorrtExecutionProvider" in providers:
        with suppress(ModuleNotFoundError):  # The system may have TensorRT in place of this wheel.
            importlib.import_module("tensorrt_libs")  # That loads its libraries.
    session = onnxruntime.InferenceSession(path, options, list(providers.items()), enable_fallback=False)
    if missing := [name for name in providers if name not in session.get_providers()]:
        raise RuntimeError(f"{missing[0]} did not start. Check the driver, and install the model's requirements.txt.")
    return session
