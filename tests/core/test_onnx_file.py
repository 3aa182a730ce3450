"""Files whose weights lie beside the graph, at a limit so low that tiny models pass it."""

import gc

import pytest
import torch

from slimgate.core import InputError
from slimgate.core.config.recipe import QuantizeConfig, Workload
from slimgate.core.measure.evaluation import evaluate, open_predictor
from slimgate.core.measure.memory import peak_memory
from slimgate.core.measure.timer import export_for_timing
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.shipping import ship
from slimgate.core.reports.output import write_output
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan
from tests.support import make_feed, make_teacher
from tests.texts import text_teacher, write_prose


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "precision"), [("basic", "fp32"), ("basic", "int8"), ("vit", "int8"), ("vit", "fp16")]
)
def test_a_file_in_two_parts_is_converted_stored_and_run_as_a_whole_one(kind, precision, tmp_path, monkeypatch):
    teacher, plan = make_teacher(kind), PrecisionPlan(name=precision)
    whole, inputs = export_for_timing(teacher, plan), teacher.example(2)
    monkeypatch.setattr("slimgate.core.models.onnx_file.LARGEST_FILE", 1000)
    write_output(tmp_path, export_for_timing(teacher, plan), None)
    stored = Bundle.open(tmp_path)
    assert (tmp_path / "model.onnx").stat().st_size < (tmp_path / "model.onnx.data").stat().st_size
    assert torch.equal(*(open_predictor(model, "onnxruntime", "cpu")(inputs) for model in (whole, stored)))
    assert peak_memory(tmp_path, Workload(), inputs.arrays()) > 0

    weights = (tmp_path / "model.onnx.data").read_bytes()
    (tmp_path / "model.onnx.data").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"model\.onnx\.data"):
        Bundle.open(tmp_path)
    (tmp_path / "model.onnx.data").write_bytes(weights)
    write_output(tmp_path, whole, None)
    assert not (tmp_path / "model.onnx.data").exists()


@pytest.mark.parametrize("precision", ["fp32", "w8"])
def test_a_language_model_works_in_two_parts_and_ships_in_one(precision, tmp_path, monkeypatch):
    teacher, plan = text_teacher(tmp_path / "model", "llama"), PrecisionPlan(name=precision)
    feed = make_feed(teacher, write_prose(tmp_path / "prose.txt"))
    usual = ship(teacher, plan, feed, QuantizeConfig())
    monkeypatch.setattr("slimgate.core.runtimes.export._LARGEST_WRITTEN", 1000)
    shipped, inputs = ship(teacher, plan, feed, QuantizeConfig()), teacher.example(2)
    assert (export_onnx(teacher).onnx.is_split, shipped.onnx.is_split) == (True, False)
    assert torch.equal(*(open_predictor(model, "onnxruntime", "cpu")(inputs) for model in (usual, shipped)))


def test_a_file_goes_with_its_bundle(teacher):
    exported = export_onnx(teacher)
    path = exported.onnx.path
    assert path.exists()
    del exported
    gc.collect()
    assert not path.parent.exists()


def test_a_workload_on_pytorch_is_scored_by_pytorch(teacher, feed):
    other = export_onnx(make_teacher("vit"))
    shipped = Bundle(teacher.model, teacher.spec, other.onnx)
    assert evaluate(teacher, shipped, feed.data.holdout, "cpu", "pytorch").kl == 0
    assert evaluate(teacher, shipped, feed.data.holdout, "cpu", "onnxruntime").kl > 0.01
