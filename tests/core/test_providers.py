"""What can be shown of the GPU paths without a GPU."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from slimgate.core import InputError
from slimgate.core.config.recipe import Workload
from slimgate.core.measure.timer import compare
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.onnx_runtime import CUDA, TENSORRT, OnnxRunner, choose_providers, computed_on_cpu
from slimgate.core.runtimes.quantize import PrecisionPlan, convert
from slimgate.pipelines import load_recipe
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
    assert choose_providers(OnnxFile(), Workload(device="cuda", cuda_graphs=True), "fp32") == {
        CUDA: {"enable_cuda_graph": "1"}
    }


@pytest.mark.parametrize("key", ["workload.tensorrt", "workload.cuda_graphs"])
def test_options_for_a_gpu_are_refused_on_a_cpu(key):
    with pytest.raises(InputError, match="need the runtime onnxruntime and the device cuda"):
        load_recipe("quickstart", {key: True})


@pytest.mark.parametrize("name", ["resnet50-gpu", "vit-gpu", "llama-gpu"])
def test_the_gpu_recipes_need_only_data(name):
    assert load_recipe(name, {"data.path": "data"}).workload.precisions == ("fp32", "fp16")


def test_the_timer_takes_the_clock_of_a_device():
    class Runner:
        def run(self):
            pass

        def synchronize(self):
            return 0.25

    np.testing.assert_array_equal(
        compare(lambda: [Runner(), Runner()], Workload(device="cuda"), 3, Machine()).candidate, [[250] * 3]
    )


def test_a_llama_in_fp16_squares_in_fp32(tmp_path):
    exported = convert(export_onnx(text_teacher(tmp_path, "llama")), PrecisionPlan(name="fp16"), [])
    graph = onnx.shape_inference.infer_shapes(exported.onnx.graph()).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}

    def results(operation):
        return {types[node.output[0]] for node in graph.node if node.op_type == operation and node.output[0] in types}

    assert results("Pow") == results("ReduceMean") == {onnx.TensorProto.FLOAT}
    assert onnx.TensorProto.FLOAT16 in results("MatMul")
