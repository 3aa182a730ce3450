"""The files that are made for a GPU: their values on the CPU, and where the real CUDA provider puts their nodes."""

import functools
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto

from slimgate.core.config.recipe import QuantizeConfig, Workload
from slimgate.core.measure.timer import export_for_timing
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.precision.shipping import ship
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.runtimes.half import to_half
from slimgate.core.runtimes.onnx_runtime import CPU, CUDA, choose_providers, open_session, run_session
from slimgate.core.runtimes.pytorch import PyTorch
from slimgate.core.runtimes.quantize import PrecisionPlan, convert
from slimgate.core.runtimes.tuning import Tuning
from tests import hollow_cuda
from tests.families import KINDS, cut, make_model, with_outliers
from tests.rounding import open_rounding
from tests.support import make_feed
from tests.texts import WORDS, text_teacher, write_reviews

FUSED, NHWC, STANDARD = Tuning(operators="fused"), Tuning(nhwc=True), Tuning(operators="standard")
HALF = PrecisionPlan(name="fp16")
QUICK = ("depthwise", "vit_pooled", "bert", "llama")


@pytest.fixture(scope="module", params=[x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in KINDS])
def files(request, tmp_path_factory):
    """Of one family, by tuning and precision."""
    bundle = with_outliers(make_model(request.param, tmp_path_factory.mktemp("family")))
    tunings = [Tuning(), FUSED, STANDARD] if bundle.structure.has_heads else [Tuning(), NHWC]
    full = {(tuning, "fp32"): export_onnx(bundle, tuning) for tuning in tunings}
    return full | {(tuning, "fp16"): convert(file, HALF, []) for (tuning, _), file in full.items()}


def error_of(exported, session, inputs):
    """Relative to the norm of what PyTorch gives in fp32."""
    actual = torch.from_numpy(exported.spec.task.replay({"model": functools.partial(run_session, session)}, inputs))
    expected = inputs.real(exported.model(*inputs)).detach()
    return float((inputs.real(actual) - expected).norm() / expected.norm())


@pytest.mark.slow
def test_every_file_gives_the_values_of_the_model(files):
    for (tuning, precision), file in files.items():
        inputs = file.example(3, ragged=True)
        assert Tuning.of(file.onnx) == tuning
        if precision == "fp32":
            check_parity(file, inputs)
        else:
            assert 1e-6 < error_of(file, open_rounding(file.onnx), inputs) < 0.02, tuning
            assert error_of(file, open_session(file.onnx, "cpu", 1), inputs) < 0.02, tuning


def test_fp16_holds_every_matrix_and_kernel(files):
    for file in (file for (_, precision), file in files.items() if precision == "fp16"):
        graph = file.onnx.graph().graph
        weights = {x.name: x.data_type for x in graph.initializer}
        products = [node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
        assert {weights[x] for node in products for x in node.input if x in weights} == {TensorProto.FLOAT16}
        assert TensorProto.FLOAT16 not in {x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)}


@pytest.mark.slow
def test_the_cuda_provider_leaves_no_work_to_the_cpu_and_accepts_a_cuda_graph(files, libraries, tmp_path):
    workload, jobs = Workload(device="cuda", cuda_graphs=True), []
    for number, ((_, precision), file) in enumerate(files.items()):
        path = shutil.copy(file.onnx.path, tmp_path / f"{number}.onnx")
        jobs.append((str(path), choose_providers(file.onnx, workload, precision)[CUDA]))
    for (tuning, precision), placed in zip(files, hollow_cuda.place(libraries, jobs), strict=True):
        assert "refused" not in placed, (tuning, precision, placed)
        assert placed["providers"] == [CUDA, CPU]
        # Only the arithmetic of shapes needs no copy between the two.
        assert not [name for name in placed["operators"] if "Memcpy" in name], (tuning, precision)
        assert ("com.ms.internal.nhwc:Conv" in placed["operators"]) == tuning.nhwc


def test_a_node_with_no_cuda_kernel_shows_without_a_gpu(libraries, tmp_path):
    text = '<ir_version: 9, opset_import: ["": 20]> graph (float[2, 2] x) => (float y) { z = Relu(x) y = Det(z) }'
    onnx.save(onnx.parser.parse_model(text), path := str(tmp_path / "odd.onnx"))
    eager, captured = hollow_cuda.place(libraries, [(path, {}), (path, {"enable_cuda_graph": "1"})])
    assert "MemcpyToHost" in eager["operators"]
    assert "graph capture" in captured["refused"]


def test_the_file_for_tensorrt_has_only_standard_operators(files):
    for (tuning, _), file in files.items():
        if tuning == STANDARD or not file.structure.has_heads:
            assert {node.domain for node in file.onnx.graph().graph.node} == {""}
            onnx.checker.check_model(file.onnx.path, full_check=True)


@pytest.mark.parametrize(
    ("kind", "counts"),
    [
        ("llama", {"MultiHeadAttention": 3, "RotaryEmbedding": 6, "SkipSimplifiedLayerNormalization": 6, "Softmax": 0}),
        ("gpt2", {"SkipLayerNormalization": 6}),
        ("bert", {"SkipLayerNormalization": 6, "MultiHeadAttention": 3}),
        ("vit", {"SkipLayerNormalization": 4, "MultiHeadAttention": 2}),
    ],
)
def test_fused_operators_stand_in_every_layer_and_survive_a_cut(kind, counts, tmp_path):
    teacher = make_model(kind, tmp_path)
    operators = [node.op_type for node in export_onnx(teacher, FUSED).onnx.graph().graph.node]
    assert {name: operators.count(name) for name in counts} == counts
    student = cut(teacher, np.random.default_rng(0))
    for precision, most in (("fp32", 1e-4), ("fp16", 0.02)):
        file = export_for_timing(student, PrecisionPlan(name=precision, tuning=FUSED))
        assert error_of(file, open_session(file.onnx, "cpu", 1), student.example(3, ragged=True)) < most


@pytest.mark.parametrize("way", ["usual", "fused", "pytorch"])
def test_rotary_angles_hold_at_late_positions_in_fp16(way, tmp_path):
    teacher = text_teacher(tmp_path, "llama", num_hidden_layers=1, head_dim=16, initializer_range=0.25)
    inputs = teacher.spec.preprocessing.pad([np.random.default_rng(0).integers(len(WORDS), size=2048).tolist()])
    if way == "pytorch":
        logits = PyTorch().predictor(replace(teacher, precision="fp16"), "cpu", 1)(inputs.arrays())
    else:
        file = export_for_timing(teacher, PrecisionPlan(name="fp16", tuning=Tuning(operators=way)))
        logits = run_session(open_rounding(file.onnx), inputs.arrays())["logits"]
    actual, expected = logits[0, 1536:], teacher.model(*inputs).detach().numpy()[0, 1536:]
    assert np.linalg.norm(actual - expected) < 0.005 * np.linalg.norm(expected)


def test_a_weight_beyond_fp16_and_a_branch_stay_in_fp32():
    text = """<ir_version: 9, opset_import: ["": 20]> graph (float[2] x, bool which) => (float[2] y)
        <float[2] huge = {1e6, 1e6}> {
        [a] positive = Relu(x)
        [b] small = Div(positive, huge)
        [c] y = If(which) <
            then_branch = yes () => (float[2] t) { t = Add(positive, small) },
            else_branch = no () => (float[2] e) { e = Neg(small) }>
    }"""
    file = OnnxFile.of(to_half(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(text)), []))
    run = functools.partial(run_session, open_session(file, "cpu", 1))
    x = np.array([2, -1], np.float32)
    np.testing.assert_allclose(run({"x": x, "which": np.array(True)})["y"], [2.000002, 0], rtol=1e-7)
    np.testing.assert_allclose(run({"x": x, "which": np.array(False)})["y"], [-2e-6, 0], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["basic", "vit", "bert"])
def test_int8_for_tensorrt_is_explicit_symmetric_and_close(kind, images, libraries, tmp_path):
    teacher = make_model(kind, tmp_path)
    feed = make_feed(teacher, write_reviews(tmp_path / "reviews.csv") if kind == "bert" else images)
    file = ship(
        teacher,
        PrecisionPlan(name="int8", tuning=STANDARD, for_tensorrt=True, levels=127),
        feed,
        QuantizeConfig(samples=32),
    )
    graph = file.onnx.graph().graph
    writers = {name: node for node in graph.node for name in node.output}
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    zeros = [constants[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    readers = [node for node in graph.node if any(x in writers and "Dequ" in writers[x].op_type for x in node.input)]
    assert len(readers) == {"basic": 22, "vit": 8, "bert": 18}[kind]
    for node in readers:
        assert [writers[writers[x].input[0]].op_type for x in node.input[:2]] == ["QuantizeLinear"] * 2
    assert Tuning.of(file.onnx) == STANDARD
    assert {node.domain for node in graph.node} == {""}
    # Unfused, as the integer kernels of a CPU without VNNI overflow on a GPU's eight full bits.
    (options := onnxruntime.SessionOptions()).add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(file.onnx.path, options, providers=["CPUExecutionProvider"])
    assert 1e-4 < error_of(file, session, feed.batch("check", 0, 8).inputs) < 0.1
    # The plain CUDA provider scores it.
    (placed,) = hollow_cuda.place(libraries, [(str(shutil.copy(file.onnx.path, tmp_path)), {})])
    assert not [name for name in placed["operators"] if "Memcpy" in name]
