"""Open a stored bundle for requests, in the runtime that it was timed in. This needs no PyTorch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import Precision, Workload
from slimgate.core.models.manifest_file import check_hashes, read_manifest_json
from slimgate.core.models.model_file import GgufFile
from slimgate.core.models.onnx_file import GRAPH_FILES, ONNX, OnnxFile
from slimgate.core.runtimes import llama_cpp, onnx_runtime, open_vino
from slimgate.core.serving.graphs import GGUF, MAIN, Graphs
from slimgate.core.serving.opening import open_served
from slimgate.core.serving.served import TOKENIZER_FILES, Served

ALLOW_CPU = "SLIMGATE_ALLOW_CPU"
_SERVED_KEYS = ("runtime", "device", "threads", "batch_size", "tensorrt", "percentile")


@dataclass(frozen=True)
class OpenModel:
    graphs: Graphs
    input_types: dict[str, np.dtype]
    task: str
    workload: Workload
    promised_ms: float | None  # The latency of one call in its verdict.


def open_model(folder: Path, on_any_hardware: bool) -> OpenModel:
    """Unless it may run `on_any_hardware`, a model for a GPU or for bf16 is refused on a machine that lacks those."""
    manifest = read_manifest_json(folder)
    if not {ONNX, GGUF} & manifest["files"].keys():
        raise InputError(f"{folder} has neither an ONNX nor a GGUF file.")
    check_hashes(folder, manifest["files"], (*GRAPH_FILES, GGUF, *TOKENIZER_FILES))
    task = manifest["architecture"].get("task", "image-classification")
    workload, promised_ms = _as_it_was_timed(folder)
    if GGUF in manifest["files"]:
        llama_cpp.LlamaCpp().check_installed()
        session = llama_cpp.open_session(GgufFile(folder), workload.threads)
        tokens = dict.fromkeys(("input_ids", "attention_mask"), np.dtype(np.int64))
        return OpenModel({MAIN: session}, tokens, task, workload, promised_ms)

    file = OnnxFile.of_bundle(folder, manifest)
    open_session = _in_openvino if workload.runtime == "openvino" else _in_onnx_runtime
    types = {
        x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in file.graph().graph.input
    }
    return OpenModel(
        graphs={
            name: open_session(x, manifest["precision"], workload, on_any_hardware) for name, x in file.by_graph.items()
        },
        input_types=types,
        task=task,
        workload=workload,
        promised_ms=promised_ms,
    )


def open_for_requests(folder: Path) -> Served:
    model = open_model(folder, on_any_hardware=True)
    if served := open_served(folder, model.graphs, model.workload.batch_size):
        return served
    raise InputError(f"This model does {model.task}, and takes only tensors.")


def _as_it_was_timed(folder: Path) -> tuple[Workload, float | None]:
    """A bundle may travel without its report. The report's own class would import PyTorch."""
    path = folder / "report.json"
    if not path.exists():
        return Workload(), None
    try:
        report = json.loads(path.read_bytes())
        timed = {key: value for key, value in report["workload"].items() if key in _SERVED_KEYS}
        timed["runtime"] = "openvino" if timed["runtime"] == "openvino" else "onnxruntime"
        return Workload(**timed), report["student"]["p95_ms" if timed.get("percentile") == 95 else "median_ms"]
    except (AttributeError, KeyError, TypeError, ValueError):
        log.warning("%s is not a report of slimgate, so the model runs on the default workload.", path)
        return Workload(), None


def _in_openvino(file: OnnxFile, precision: Precision, workload: Workload, on_any_hardware: bool) -> Any:
    runtime = open_vino.OpenVino()
    runtime.check_installed()
    if on_any_hardware and not runtime.has_hardware_for(precision):
        log.warning("This CPU has no instructions for %s, so the model runs in fp32.", precision)
        precision = "fp32"
    return open_vino.open_session(file, precision, workload.threads)


def _in_onnx_runtime(file: OnnxFile, precision: Precision, workload: Workload, on_any_hardware: bool) -> Any:
    try:
        providers = onnx_runtime.choose_providers(file, workload, precision)
        return onnx_runtime.open_session(file, workload.device, workload.threads, providers)
    except InputError as error:
        if workload.device == "cpu":
            raise
        if not on_any_hardware:
            raise InputError(f"{error} To serve it on the CPU, set {ALLOW_CPU}=1.") from error
        log.warning("This model is for a GPU, and this machine has none that it can use, so it runs on the CPU.")
        return onnx_runtime.open_session(file, "cpu", workload.threads)
