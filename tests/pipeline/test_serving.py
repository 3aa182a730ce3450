"""The examples of docs/serving.md, in processes that can import neither PyTorch nor slimgate."""

import json
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from PIL import Image

from slimgate.core.base.errors import Fault
from slimgate.core.config.recipe import Workload
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.onnx_runtime import CPU, CUDA, TENSORRT
from slimgate.core.runtimes.runtime import Execution
from slimgate.pipelines.workspace import Workspace
from slimgate.steps.tracking.queries import get_version
from slimgate.steps.tracking.versions import downloaded, is_intact, proven
from tests.pipeline.project import DIRECT, free_port, serving
from tests.pipeline.registry import submit
from tests.shipped import colour_reader
from tests.support import make_teacher
from tests.texts import text_teacher

PAGE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
(IMAGE_EXAMPLE,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
BLOCKER = "import sys\nsys.modules.update(dict.fromkeys(['torch', 'timm', 'transformers', 'zenml', 'slimgate']))\n"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace.at(tmp_path_factory.mktemp("serving"))


@pytest.fixture
def clean(workspace, tmp_path, cli):
    """The options of a clean process. `cli` restores the environment."""
    workspace.activate()
    workspace.open_experiment("slimgate")
    (tmp_path / "sitecustomize.py").write_text(BLOCKER)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path), "PATH": path}}


def crown(name, shipped):
    MlflowClient().set_registered_model_alias(name, "champion", str(submit(name, shipped)))


def run_example(code, clean):
    script = f"{code}print(__import__('json').dumps(answer))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False, **clean)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_from_a_photo_to_a_label(clean, tmp_path):
    shipped = make_teacher()
    preprocessing = shipped.spec.preprocessing.model_copy(update={"crop_pct": 0.875, "interpolation": "bicubic"})
    shipped = export_onnx(
        type(shipped)(shipped.model, shipped.spec.model_copy(update={"preprocessing": preprocessing}))
    )
    crown("quickstart", shipped)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(53, 90, 3), dtype=np.uint8)).save(
        tmp_path / "photo.jpg"
    )

    pixels = preprocessing.normalise(
        preprocessing.center_crop(preprocessing.resize(Image.open(tmp_path / "photo.jpg")))
    )
    expected = shipped.model(pixels[None]).detach()
    answer = run_example(IMAGE_EXAMPLE, clean)
    assert answer["label"] == shipped.spec.labels[expected.argmax()]
    np.testing.assert_allclose(
        [answer["probabilities"][x] for x in shipped.spec.labels], expected[0].softmax(0), atol=1e-4
    )


@pytest.mark.slow
def test_mlflow_serves_a_language_model_whose_cache_starts_with_a_masked_token(clean, tmp_path):
    shipped = export_onnx(text_teacher(tmp_path / "llama", "llama"))
    crown("writer", shipped)
    with proven(get_version("writer", 1)) as folder:
        request = json.loads((folder / "serving_input_example.json").read_text())
    request["inputs"] |= {"input_ids": [[0, 11, 7]], "attention_mask": [[0, 1, 1, 1]]}
    port = free_port()
    command = f"mlflow models serve --model-uri models:/writer@champion --env-manager local --port {port}"
    with serving([sys.executable, "-m", *command.split()], port, **clean) as address:
        post = urllib.request.Request(
            f"{address}/invocations", json.dumps(request).encode(), {"Content-Type": "application/json"}
        )
        logits = json.load(DIRECT.open(post))["predictions"]["logits"]
    np.testing.assert_allclose(logits, shipped.model(torch.tensor([[0, 11, 7]])).detach(), atol=1e-3)


# In place of a card: it prints what ONNX Runtime is asked for, and computes on the CPU.
PRETENDED_GPU = """
import json, sys, onnxruntime
onnxruntime.preload_dlls = lambda: print("CUDA is loaded")
class Session(onnxruntime.InferenceSession):
    def __init__(self, path, options, providers, enable_fallback):
        print(json.dumps([providers, options.intra_op_num_threads, enable_fallback]))
        super().__init__(path, options, ["CPUExecutionProvider"])
        self.get_providers = lambda: [name for name, _ in providers]
onnxruntime.InferenceSession = Session
"""
CLIENT = """
import mlflow, numpy
model = mlflow.pyfunc.load_model("models:/{}/1")
print(model.predict(dict(images=numpy.ones((1, 3, 32, 32), "float32")))["logits"].round(3).tolist())
"""
TIMED = {
    TENSORRT: {"trt_fp16_enable": "1", "trt_int8_enable": "0", "trt_engine_cache_path": "/tmp/engines"},
    CUDA: {"prefer_nhwc": "1", "enable_cuda_graph": "1", "device_id": "3"},
    CPU: {},
}


def submit_for_cuda(name, tensorrt=False):
    workload = Workload(image_size=32, device="cuda", tensorrt=tensorrt, threads=2)
    execution = Execution(providers=TIMED, cpu_nodes=[])
    return get_version(name, submit(name, colour_reader(3), workload=workload, execution=execution))


def requirements(version):
    with downloaded(version) as folder:
        return [line.partition("==")[0] for line in (folder / "requirements.txt").read_text().splitlines()]


def call(code, clean, **variables):
    options = clean | {"env": clean["env"] | variables}
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False, **options)


@pytest.mark.slow
def test_a_version_for_cuda_brings_and_loads_its_libraries_and_has_the_options_that_were_timed(clean, tmp_path):
    version = submit_for_cuda("engine", tensorrt=True)
    assert requirements(version) == [
        "mlflow",
        "onnx",
        "onnxruntime-gpu[cuda,cudnn]",
        "pillow",
        "tensorrt-cu13-libs<11,>=10",
    ]
    (tmp_path / "tensorrt_libs.py").write_text("print('TensorRT is loaded')")
    result = call(PRETENDED_GPU + CLIENT.format("engine"), clean)
    assert result.returncode == 0, result.stderr
    *loaded, asked, logits = result.stdout.splitlines()
    assert loaded == ["CUDA is loaded", "TensorRT is loaded"]
    assert json.loads(asked) == [[[TENSORRT, {"trt_fp16_enable": "True"}], [CUDA, {"prefer_nhwc": "1"}]], 2, False]
    assert json.loads(logits) == [[1, 1, 1]]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_a_version_for_cuda_serves_only_on_request_and_is_not_broken(clean):
    version = submit_for_cuda("card")
    assert requirements(version) == ["mlflow", "onnx", "onnxruntime-gpu[cuda,cudnn]", "pillow"]
    refused = call(CLIENT.format("card"), clean)
    assert (refused.returncode, refused.stderr.splitlines()[-1]) == (
        1,
        "To serve it on the CPU, set SLIMGATE_ALLOW_CPU=1.",
    )
    allowed = call(CLIENT.format("card"), clean, SLIMGATE_ALLOW_CPU="1")
    assert json.loads(allowed.stdout.splitlines()[-1]) == [[1, 1, 1]]
    assert "It runs on the CPU" in allowed.stderr

    assert is_intact(version)
    with pytest.raises(Fault, match=f"is for {CUDA}, so only a machine that has it"), proven(version):
        pass
