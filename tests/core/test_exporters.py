"""The files that torch.export writes: their values, their interface, and their likeness to the drafts."""

import shutil
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from slimgate import core
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.pruning.checks import check_supported
from slimgate.core.runtimes import export
from slimgate.core.runtimes.export import check_parity, export_onnx, exporter_of
from slimgate.core.runtimes.onnx_runtime import open_session
from slimgate.core.runtimes.quantize import PrecisionPlan, convert
from slimgate.core.runtimes.tuning import Tuning
from tests import hollow_cuda, written
from tests.core import test_every_task, test_more_families
from tests.core.test_gpu_files import error_of
from tests.core.test_written_models import teacher_of
from tests.families import KINDS, cut, make_model
from tests.support import BRIEF, load_model, make_teacher, profile_by_macs, replace_stage
from tests.tasks import open_run
from tests.texts import LENGTH, MOODS

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|enable_nested_tensor)")
EXPORTED = [kind for kind in KINDS if kind != "llama"]  # Its graph is written without an exporter.
WORKING = ("Conv", "Gemm", "MatMul", "Norm", "Attention", "Pool", "Gelu", "Softmax", "Resize")


def captured(bundle, **tuning):
    """A file whose values differ from the model's would have been traced."""
    exported = export_onnx(bundle, Tuning(**tuning), "auto")
    assert exporter_of(exported.onnx) == "auto"
    return exported


def interface(exported):
    session = open_session(exported.onnx, "cpu", 1)
    return [(x.name, x.type, x.shape[:1]) for x in (*session.get_inputs(), *session.get_outputs())]


def work_of(exported, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimised.onnx"), 3
    onnxruntime.InferenceSession(exported.onnx.path, options, ["CPUExecutionProvider"])
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    found = Counter(node.op_type for node in nodes if any(part in node.op_type for part in WORKING))
    if found["SkipLayerNormalization"] == 1:  # That of the embeddings.
        found["LayerNormalization"] += found.pop("SkipLayerNormalization")
    return found


@pytest.mark.parametrize("kind", [x if x == "vit" else pytest.param(x, marks=pytest.mark.slow) for x in EXPORTED])
def test_the_runtime_does_the_same_work_for_the_draft_and_for_the_file_that_ships(kind, tmp_path):
    student = cut(make_model(kind, tmp_path), np.random.default_rng(0))
    draft, final = export_onnx(student), captured(student)
    assert interface(final) == interface(draft)
    assert work_of(final, tmp_path) == work_of(draft, tmp_path)
    assert b"site-packages" not in final.onnx.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("habit", written.WRITTEN)
def test_a_model_as_people_write_it_is_captured_after_a_cut(habit, tmp_path):
    student = cut(teacher_of(habit, tmp_path), np.random.default_rng(0))
    check_parity(captured(student), student.example(7))


@pytest.mark.slow
@pytest.mark.parametrize("kind", test_every_task.KINDS)
def test_every_task_keeps_its_inputs_and_outputs(kind, tmp_path):
    model, data, settings = test_every_task.write_subject(kind, tmp_path)
    student = cut(open_run(model, data, **settings)[0], np.random.default_rng(0))
    assert interface(captured(student)) == interface(export_onnx(student))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mpnet", "modernbert", "deberta-v2 as v3", "llama", "ernie"])
def test_other_families_of_text_are_captured_at_any_length(name, tmp_path, monkeypatch):
    test_more_families.save_classifier(tmp_path, name, monkeypatch)
    teacher = check_supported(load_model(tmp_path, list(MOODS), image_size=LENGTH)[0])
    check_parity(captured(cut(teacher, np.random.default_rng(0))), teacher.example(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layer", "quantized"),
    [("basic", "layer2.0.conv1", "DequantizeLinear"), ("bert", "model.bert.encoder.layer.1.output.dense", "Integer")],
)
def test_lower_precisions_find_their_layers_and_stay_on_a_gpu(kind, layer, quantized, libraries, tmp_path):
    file = captured(make_model(kind, tmp_path), operators="usual" if kind == "basic" else "fused")
    inputs = file.example(3, ragged=True)
    whole, mixed = (convert(file, PrecisionPlan(name="int8", float_layers=x), [inputs]) for x in ([], [layer]))
    counts = [sum(quantized in node.op_type for node in x.onnx.graph().graph.node) for x in (whole, mixed)]
    assert 0 < counts[0] - counts[1] <= 2
    half = convert(file, PrecisionPlan(name="fp16"), [])
    assert 1e-6 < error_of(half, open_session(half.onnx, "cpu", 1), inputs) < 0.02
    (placed,) = hollow_cuda.place(libraries, [(str(shutil.copy(half.onnx.path, tmp_path)), {"enable_cuda_graph": "1"})])
    assert not [name for name in placed["operators"] if "Memcpy" in name]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(4, 64), nn.Linear(64, 2)

    def forward(self, x):
        if x.isnan().any():
            raise ValueError("A value is missing.")
        return self.head(self.hidden(x).relu())


@pytest.mark.parametrize(
    ("make", "setting", "exporter"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2)), "auto", "auto"),
        (lambda: nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2)), "torchscript", "torchscript"),
        (Branching, "auto", "torchscript"),
    ],
)
def test_a_run_ships_from_torch_export_or_says_that_it_does_not(
    make, setting, exporter, tmp_path, monkeypatch, messages
):
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    settings = {key: BRIEF[key] for key in ("search.steps", "finetune.steps", "benchmark.pairs")}
    settings |= {"probes.enabled": False, "exporter": setting}
    rows = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    result = core.compress(make(), rows, speedup=1.3, precision="fp32", out=tmp_path, settings=settings)
    file = OnnxFile(tmp_path)
    assert exporter_of(file) == exporter
    assert ("torch.export cannot follow" in messages.text) == (setting != exporter)
    session = open_session(file, "cpu", 1)
    (actual,) = session.run(None, {session.get_inputs()[0].name: rows.numpy()})
    np.testing.assert_allclose(actual, result.model(rows).detach(), atol=1e-5)


def test_a_pytorch_without_the_tracer_captures_its_drafts_too(monkeypatch):
    monkeypatch.setattr(export, "has_tracer", lambda: False)
    monkeypatch.delattr(export, "trace")
    exported = export_onnx(teacher := make_teacher("vit", depth=1))
    check_parity(exported, teacher.example(3))
    assert exporter_of(exported.onnx) == "auto"
