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

from slimgate.core.runtimes.export import export_onnx
from slimgate.pipelines.workspace import Workspace
from slimgate.steps.tracking.queries import get_version
from slimgate.steps.tracking.versions import proven
from tests.pipeline.project import DIRECT, free_port, serving
from tests.pipeline.registry import submit
from tests.support import make_teacher
from tests.texts import text_teacher

PAGE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
IMAGE_EXAMPLE, SENTENCE_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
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
    script = f"{code}print(logits.tolist())"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False, **clean)
    assert result.returncode == 0, result.stderr
    label, logits = result.stdout.splitlines()
    return label, json.loads(logits)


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
    label, logits = run_example(IMAGE_EXAMPLE, clean)
    assert label == shipped.spec.labels[expected.argmax()]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_from_a_sentence_to_a_label(clean, tmp_path):
    shipped = export_onnx(text_teacher(tmp_path / "bert", "bert"))
    crown("reviews", shipped)
    tokenization = shipped.spec.preprocessing
    expected = shipped.model(*tokenization.pad([tokenization.open_tokenizer(True).encode("a witty film").ids])).detach()
    label, logits = run_example(SENTENCE_EXAMPLE, clean)
    assert label == shipped.spec.labels[expected.argmax()]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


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
