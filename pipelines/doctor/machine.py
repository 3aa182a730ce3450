"""Checks of the machine that this process runs on."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from slimgate.core.base.errors import Fault
from slimgate.core.runtimes.onnx_runtime import CPU, CUDA, TENSORRT
from slimgate.pipelines.doctor.finding import Finding, attempt
from slimgate.steps.faults import explain_outage, tracking_address

_LEAST_FREE_BYTES = 2 * 10**9
# This runs in a process of its own, because the runtime writes why a provider failed straight to the terminal.
_PROVIDER_TRIAL = """
import importlib.util, sys, numpy, onnx, onnxruntime
graph = '<ir_version: 9, opset_import: ["": 20]> trial (float[1,1,4,4] x) => (float[1,1,1,1] y) {y = Conv(x, x)}'
if "CUDAExecutionProvider" in sys.argv:
    onnxruntime.preload_dlls()
if "TensorrtExecutionProvider" in sys.argv and importlib.util.find_spec("tensorrt_libs"):
    import tensorrt_libs
session = onnxruntime.InferenceSession(onnx.parser.parse_model(graph).SerializeToString(), providers=sys.argv[1:])
session.run(None, {"x": numpy.ones((1, 1, 4, 4), "float32")})
sys.exit(session.get_providers()[0] != sys.argv[1])
"""


def check_compute(gpu_expected: bool) -> Iterator[Finding]:
    driver = "Check `nvidia-smi`: the driver must support this PyTorch's CUDA. A pod needs NVIDIA's container runtime."
    yield (gpu := attempt("GPU", _gpu, driver, gpu_expected))
    wheels = "Uninstall onnxruntime and onnxruntime-gpu, and install slimgate again."
    yield attempt("ONNX Runtime", _one_runtime, wheels)
    if gpu.state == "ok":
        libraries = (
            "Install the onnxruntime-gpu that is built for this PyTorch's CUDA and cuDNN; constraints.txt has a pair."
        )
        yield attempt("CUDA provider", lambda: _provider(CUDA), libraries)
        tensorrt = "For workload.tensorrt, install tensorrt-cu13-libs 10, or put TensorRT on LD_LIBRARY_PATH."
        yield attempt("TensorRT provider", lambda: _provider(TENSORRT, CUDA), tensorrt, needed=False)


def check_folder(subject: str, folder: Path, remedy: str) -> Finding:
    def probe() -> str:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        if (free := shutil.disk_usage(nearest).free) < _LEAST_FREE_BYTES:
            raise Fault(f"{folder} has only {free / 1e9:.1f} GB free.")
        return f"{folder}, {free / 1e9:.0f} GB free"

    return attempt(subject, probe, remedy)


def check_mlflow(remedy: str) -> Finding:
    def probe() -> str:
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
        from mlflow import MlflowClient

        try:
            MlflowClient().search_experiments(max_results=1)
            MlflowClient().search_registered_models(max_results=1)
        except Exception as error:
            raise Fault((explain_outage(error) or str(error)).partition(" Finished steps")[0]) from error
        return tracking_address()

    return attempt("MLflow", probe, remedy)


def check_mlflow_artifacts(remedy: str) -> Finding:
    def probe() -> str:
        from mlflow import MlflowClient, artifacts

        from slimgate.steps.tracking.runs import open_experiment

        client = MlflowClient()
        run = client.create_run(open_experiment("slimgate-doctor")).info
        try:
            client.log_text(run.run_id, "trial", "trial.txt")
            artifacts.load_text(f"{run.artifact_uri}/trial.txt")
        finally:
            client.delete_run(run.run_id)
        return "written and read"

    return attempt("MLflow's artifacts", probe, remedy)


def _gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        raise Fault(f"PyTorch {torch.__version__} finds no CUDA device.")
    torch.ones(2, device="cuda").sum().item()
    return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"


def _one_runtime() -> str:
    found = [
        f"{name} {x.version}" for name in ("onnxruntime", "onnxruntime-gpu") for x in metadata.distributions(name=name)
    ]
    if len(set(found)) > 1:
        raise Fault(f"{' and '.join(found)} overwrite each other.")
    _provider(CPU)
    return found[0]


def _provider(*names: str) -> str:
    trial = subprocess.run([sys.executable, "-P", "-c", _PROVIDER_TRIAL, *names], capture_output=True, text=True)
    if trial.returncode:
        lines = [line for line in (trial.stderr + trial.stdout).splitlines() if "rror" in line or "ailed" in line]
        raise Fault(lines[0][-300:] if lines else "It does not start.")
    return "runs a convolution"
