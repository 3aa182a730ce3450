from types import SimpleNamespace

import onnx
import pytest
import torch

from slimgate.core import compress
from slimgate.core.config.recipe import Workload
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.measure.memory import peak_memory
from slimgate.core.measure.timer import export_for_timing
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.onnx_runtime import CUDA, TENSORRT, OnnxRuntime
from slimgate.core.runtimes.pytorch import PyTorch
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.tuning import Tuning
from tests.core.test_ranks import finetune
from tests.families import make_model, with_outliers
from tests.gpu import ON_A_CARD, need
from tests.support import ARCHITECTURES, BRIEF
from tests.tasks import open_run
from tests.texts import LENGTH, save_text_model, write_reviews

pytestmark = ON_A_CARD


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("runtime", ["onnxruntime", "pytorch"])
@pytest.mark.parametrize("kind", ["basic", "vit"])
def test_the_whole_job_runs_on_cuda(images, kind, runtime, precision, monkeypatch):
    monkeypatch.setattr("slimgate.core.measure.benchmark.peak_memory", peak_memory)  # Other tests skip it.
    if runtime == "onnxruntime":
        need("CUDA")
    name, args = ARCHITECTURES[kind]
    workload = {"workload.device": "cuda", "workload.runtime": runtime, "workload.batch_size": 2048}
    settings = BRIEF | workload | {"model.args": args, "device": "cuda"}
    report = compress(name, images, speedup=1.2, precision=precision, settings=settings).report
    assert report.hardware.gpu
    assert report.student.parameters < report.teacher.parameters or report.precision == "fp16"
    assert report.student.accuracy > 0.8
    assert report.student.peak_memory_bytes > 0


@pytest.mark.parametrize("kind", ["basic", "depthwise", "vit_pooled", "merged_tokens", "swin", "bert", "gpt2", "llama"])
def test_every_runtime_and_tuning_gives_the_logits_of_the_cpu(kind, tmp_path):
    bundle = with_outliers(make_model(kind, tmp_path))
    inputs = bundle.example(3, ragged=True)
    expected = inputs.predicting(bundle.model(*inputs)).detach()
    tuned = Tuning(operators="fused") if bundle.structure.has_heads else Tuning(nhwc=True)
    for runtime, tuning in [("pytorch", Tuning()), ("onnxruntime", Tuning()), ("onnxruntime", tuned)]:
        if runtime == "onnxruntime":
            need("CUDA")
        for precision in ("fp32", "fp16"):
            file = export_for_timing(bundle, PrecisionPlan(name=precision, tuning=tuning))
            error = (open_predictor(file, runtime, "cuda")(inputs) - expected).norm() / expected.norm()
            assert error < 0.03, (runtime, tuning, precision)


@pytest.mark.parametrize(
    ("precision", "tensorrt", "cuda_graphs"),
    [
        *(("fp32", False, True), ("fp16", False, False), ("fp16", False, True)),
        *(("fp32", True, False), ("fp16", True, True), ("int8", True, False)),
    ],
)
def test_each_way_to_run_gives_the_logits_of_pytorch_and_records_itself(teacher, precision, tensorrt, cuda_graphs):
    need("TensorRT" if tensorrt else "CUDA")
    workload, inputs = Workload(device="cuda", tensorrt=tensorrt, cuda_graphs=cuda_graphs), teacher.example(1)
    arguments = export_for_timing(teacher, PrecisionPlan(name=precision, tuning=Tuning.first(workload))), workload
    runner = OnnxRuntime().runner(*arguments, inputs.arrays())
    for _ in range(4):  # The later calls replay.
        runner.run()
    expected = teacher.model(*inputs)
    assert (torch.from_numpy(runner.outputs()[0]) - expected).norm() < 0.1 * expected.norm()

    execution = OnnxRuntime().describe(*arguments, inputs.arrays())
    provider, option = (TENSORRT, "trt_cuda_graph_enable") if tensorrt else (CUDA, "enable_cuda_graph")
    assert execution.providers[provider][option] == str(int(cuda_graphs))
    assert next(iter(execution.providers)) == provider
    assert execution.cpu_nodes == []


def test_a_node_with_no_cuda_kernel_is_named():
    need("CUDA")
    text = '<ir_version: 9, opset_import: ["": 20]> graph (float[2, 2] x) => (float y) { [odd] y = Det(x) }'
    example = {"x": torch.eye(2).numpy()}
    model = SimpleNamespace(onnx=OnnxFile.of(onnx.parser.parse_model(text)), precision="fp32")
    assert OnnxRuntime().describe(model, Workload(device="cuda"), example).cpu_nodes == ["odd (Det)"]


def test_pytorch_is_timed_by_cuda_events(teacher):
    runner = PyTorch().runner(teacher, Workload(runtime="pytorch", device="cuda"), teacher.example(1).arrays())
    runner.run()
    assert runner.synchronize() > 0


@pytest.mark.slow
def test_peak_memory_is_the_models_own_and_halves_in_fp16(tmp_path):
    save_text_model(
        tmp_path / "model",
        "bert",
        hidden_size=1024,
        num_attention_heads=16,
        num_hidden_layers=8,
        intermediate_size=4096,
    )
    teacher, *_ = open_run(
        tmp_path / "model", write_reviews(tmp_path / "reviews.csv"), **{"workload.sequence_length": LENGTH}
    )
    workload, weights = Workload(runtime="pytorch", device="cuda"), sum(x.nbytes for x in teacher.model.parameters())
    for precision, expected in (("fp32", weights), ("fp16", weights / 2)):
        export_for_timing(teacher, PrecisionPlan(name=precision)).save(tmp_path / precision)
        measured = peak_memory(tmp_path / precision, workload, teacher.example(1).arrays())
        # cuBLAS keeps a workspace of some tens of megabytes.
        assert expected < measured < expected + 100e6


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_distil_as_one_does_with_twice_the_batch(images):
    two, one = finetune(images, device="cuda", gpus=2, batch_size=4), finetune(images, device="cuda", batch_size=8)
    assert dict(two[2].curves["loss"]) == pytest.approx(dict(one[2].curves["loss"]), rel=0.05)
