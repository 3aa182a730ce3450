"""ONNX Runtime's execution providers: which ones a workload takes, with what options, and what they really ran."""

import atexit
import functools
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from slimgate.core.config.recipe import Precision, Workload
from slimgate.core.models.onnx_file import OnnxFile

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
# In order of preference, each with its options.
Providers = dict[str, dict[str, str]]


def plain_providers(device: str) -> Providers:
    return {CUDA if device == "cuda" else CPU: {}}


def provider_names(workload: Workload) -> list[str]:
    """What TensorRT cannot run falls to CUDA, where it would otherwise fall to the CPU."""
    return [TENSORRT] * workload.tensorrt + list(plain_providers(workload.device))


def choose_providers(onnx: OnnxFile, workload: Workload, precision: Precision) -> Providers:
    providers: Providers = {name: {} for name in provider_names(workload)}
    if workload.tensorrt:
        providers[TENSORRT] = {
            "trt_fp16_enable": str(precision == "fp16"),
            "trt_cuda_graph_enable": str(workload.cuda_graphs),
            # The timer loads each model several times, and an engine takes minutes to build. The provider names
            # an engine after the graph's nodes, which two plans share, so each file gets a folder of its own.
            "trt_engine_cache_enable": "True",
            "trt_engine_cache_path": str(
                _engines() / hashlib.sha256(b"".join(hashlib.sha256(x).digest() for x in onnx.contents())).hexdigest()
            ),
            "trt_timing_cache_enable": "True",
            "trt_timing_cache_path": str(_engines()),
        }
    elif workload.cuda_graphs:
        providers[CUDA] = {"enable_cuda_graph": "1"}
    return providers


def computed_on_cpu(trace: Path) -> list[str]:
    """The nodes in a session's profile that did arithmetic on the CPU.

    Nodes with integer results are left out: the runtime puts the arithmetic of shapes there on purpose.
    """
    nodes = {}
    for event in json.loads(trace.read_text()):
        details = event.get("args") or {}
        types = [name for output in details.get("output_type_shape", ()) for name in output]
        if details.get("provider") == CPU and any("float" in name or name == "double" for name in types):
            nodes[event["name"].removesuffix("_kernel_time")] = details["op_name"]
    return [f"{name} ({operation})" for name, operation in nodes.items()]


@functools.cache
def _engines() -> Path:
    folder = tempfile.mkdtemp(prefix="slimgate-engines-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
