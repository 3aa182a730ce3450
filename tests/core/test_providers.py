"""What can be shown of the GPU paths without a GPU."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from slimgate.core import InputError
from slimgate.core.base import hardware
from slimgate.core.config.recipe import Workload
from slimgate.core.measure.timer import compare
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes import onnx_runtime
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.onnx_runtime import (
    CUDA,
    TENSORRT,
    OnnxRunner,
    check_engine,
    choose_providers,
    computed_on_cpu,
)
from slimgate.core.runtimes.tuning import Tuning
from slimgate.pipelines import load_recipe
from slimgate.pipelines.doctor import machine
from tests.machine import Machine
from tests.texts import text_teacher

SHAPES_AND_SUMS = """
<ir_version: 9, opset_import: ["": 20]>
graph (float[N, 2] x) => (float[N, 2] y, int64[2] size) {
    [sum] y = Add(x, x)
    [shape] shape = Shape(x)
    [twice] size = Add(shape, shape)
}
"""


def test_the_check_for_fallback_names_arithmetic_and_leaves_out_shapes(tmp_path):
    model, example = onnx.parser.parse_model(SHAPES_AND_SUMS), {"x": np.ones((3, 2), np.float32)}
    runner = OnnxRunner(OnnxFile.of(model), "fp32", Workload(), example, tmp_path / "trace")
    runner.run()
    assert computed_on_cpu(Path(runner.session.end_profiling())) == ["sum (Add)"]


def test_tensorrt_falls_to_cuda_and_shares_no_engine_between_files():
    workload = Workload(device="cuda", tensorrt=True, cuda_graphs=True)
    first, second = (
        choose_providers(OnnxFile.of(onnx.ModelProto(doc_string="one")), workload, "fp16"),
        choose_providers(OnnxFile.of(onnx.ModelProto(doc_string="two")), workload, "fp32"),
    )
    assert list(first) == [TENSORRT, CUDA]
    assert first[TENSORRT]["trt_engine_cache_path"] != second[TENSORRT]["trt_engine_cache_path"]
    assert (first[TENSORRT]["trt_fp16_enable"], second[TENSORRT]["trt_fp16_enable"]) == ("True", "False")
    assert choose_providers(OnnxFile.of(onnx.ModelProto()), Workload(device="cuda", cuda_graphs=True), "fp32") == {
        CUDA: {"enable_cuda_graph": "1"}
    }


@pytest.mark.parametrize("key", ["workload.tensorrt", "workload.cuda_graphs"])
def test_options_for_a_gpu_are_refused_on_a_cpu(key):
    with pytest.raises(InputError, match="need the runtime onnxruntime and the device cuda"):
        load_recipe("quickstart", {key: True})


@pytest.mark.parametrize("name", ["resnet50-gpu", "vit-gpu", "llama-gpu"])
def test_the_gpu_recipes_need_only_data(name):
    assert load_recipe(name, {"data.path": "data"}).workload.precisions == ("fp32", "fp16", "w8", "w4")


def test_the_timer_takes_the_clock_of_a_device():
    class Runner:
        def run(self):
            pass

        def synchronize(self):
            return 0.25

    np.testing.assert_array_equal(
        compare(lambda: [Runner(), Runner()], Workload(device="cuda"), 3, Machine()).candidate, [[250] * 3]
    )


@pytest.mark.parametrize("wrong", [0.0, np.nan])
def test_an_engine_that_gives_other_logits_is_refused(wrong):
    logits = np.array([[1.0, -2.0, 3.0]])
    check_engine(1.01 * logits, logits)
    with pytest.raises(InputError, match="differs from the file that was scored"):
        check_engine(wrong * logits, logits)


def test_an_engine_for_the_last_logits_is_compared_with_those_alone(tmp_path, monkeypatch):
    """The CPU stands in for both providers, so the engine is right."""
    open_session, teacher = onnx_runtime.open_session, text_teacher(tmp_path, "llama")
    monkeypatch.setattr(onnx_runtime, "open_session", lambda *given: open_session(*given[:3], None, *given[4:]))
    monkeypatch.setattr(onnx_runtime, "providers_of", lambda _: {TENSORRT: {}})
    file = export_onnx(teacher, Tuning(operators="standard", last_logits=True))
    workload = Workload().model_copy(update={"tensorrt": True})
    execution = onnx_runtime.OnnxRuntime().describe(file, workload, teacher.example(2).arrays())
    assert list(execution.providers) == [TENSORRT]


def test_the_doctor_loads_the_wheel_of_tensorrt_before_it_tries_the_provider(tmp_path, monkeypatch):
    (tmp_path / "tensorrt_libs.py").write_text("raise SystemExit('Error: the wheel was loaded')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(machine, "_gpu", lambda: "a card")
    findings = {finding.subject: finding.detail for finding in machine.check_compute(True)}
    assert "the wheel was loaded" in findings["TensorRT provider"]
    assert "the wheel was loaded" not in findings["CUDA provider"]


def test_on_cuda_pytorch_compiles_no_kernels_as_it_goes(monkeypatch):
    native = pytest.importorskip("torch.backends.python_native")
    native.triton.enable()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert hardware.pick_device("cpu").type == "cpu" and native.triton.enabled
    assert hardware.pick_device("auto").type == "cuda" and not native.triton.enabled


def test_int8_on_a_gpu_takes_tensorrt_and_a_file_made_for_it(teacher):
    on_cuda = {"workload.device": "cuda", "precision": "int8"}
    with pytest.raises(InputError, match=r"or set workload\.tensorrt=true"):
        load_recipe("quickstart", on_cuda)
    with pytest.raises(InputError, match="not TensorRT's"):
        load_recipe("quickstart", on_cuda | {"workload.tensorrt": True, "qat.steps": 5})
    workload = load_recipe("quickstart", on_cuda | {"workload.tensorrt": True}).workload
    options = choose_providers(export_onnx(teacher, Tuning.first(workload)).onnx, workload, "int8")[TENSORRT]
    assert options["trt_int8_enable"] == options["trt_fp16_enable"] == "True"
    with pytest.raises(InputError, match="This int8 file is for CPUs"):
        choose_providers(export_onnx(teacher).onnx, workload, "int8")
