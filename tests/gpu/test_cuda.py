from types import SimpleNamespace

import onnx
import pytest
import torch

from slimgate.core import compress
from slimgate.core.config.recipe import Workload
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.onnx_runtime import CUDA, TENSORRT, OnnxRuntime
from slimgate.core.runtimes.pytorch import PyTorch
from slimgate.core.runtimes.quantize import PrecisionPlan, convert
from slimgate.pipelines.doctor.machine import check_compute
from tests.core.test_ranks import finetune
from tests.support import ARCHITECTURES, BRIEF

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("runtime", ["onnxruntime", "pytorch"])
@pytest.mark.parametrize("kind", ["basic", "vit"])
def test_the_whole_job_runs_on_cuda(images, kind, runtime, precision):
    name, args = ARCHITECTURES[kind]
    workload = {"workload.device": "cuda", "workload.runtime": runtime, "workload.batch_size": 2048}
    settings = BRIEF | workload | {"model.args": args, "device": "cuda"}
    report = compress(name, images, speedup=1.2, precision=precision, settings=settings).report
    assert report.hardware.gpu
    assert report.student.parameters < report.teacher.parameters or report.precision == "fp16"
    assert report.student.accuracy > 0.8
    assert report.student.peak_memory_bytes > 0


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("tensorrt", [False, True])
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_each_way_to_run_gives_the_logits_of_pytorch_and_records_itself(teacher, precision, tensorrt, cuda_graphs):
    if tensorrt and (finding := list(check_compute(True))[-1]).state != "ok":
        pytest.skip(f"{finding.subject}: {finding.detail}")
    exported, inputs = convert(export_onnx(teacher), PrecisionPlan(name=precision), []), teacher.example(4)
    arguments = (exported, Workload(device="cuda", tensorrt=tensorrt, cuda_graphs=cuda_graphs))
    runner = OnnxRuntime().runner(*arguments, inputs.arrays())
    for _ in range(4):  # The later calls replay.
        runner.run()
    runner.synchronize()
    (logits,) = runner._binding.copy_outputs_to_cpu()
    torch.testing.assert_close(torch.from_numpy(logits), teacher.model(*inputs), atol=0.05, rtol=0.05)

    execution = OnnxRuntime().describe(*arguments, inputs.arrays())
    provider, option = (TENSORRT, "trt_cuda_graph_enable") if tensorrt else (CUDA, "enable_cuda_graph")
    assert execution.providers[provider][option] == str(int(cuda_graphs))
    assert execution.cpu_nodes == []


def test_a_node_with_no_cuda_kernel_is_named():
    text = '<ir_version: 9, opset_import: ["": 20]> graph (float[2, 2] x) => (float y) { [odd] y = Det(x) }'
    example = {"x": torch.eye(2).numpy()}
    model = SimpleNamespace(onnx=OnnxFile.of(onnx.parser.parse_model(text)), precision="fp32")
    assert OnnxRuntime().describe(model, Workload(device="cuda"), example).cpu_nodes == ["odd (Det)"]


def test_pytorch_is_timed_by_cuda_events(teacher):
    runner = PyTorch().runner(teacher, Workload(runtime="pytorch", device="cuda"), teacher.example(1).arrays())
    runner.run()
    assert runner.synchronize() > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_distil_as_one_does_with_twice_the_batch(images):
    two, one = finetune(images, device="cuda", gpus=2, batch_size=4), finetune(images, device="cuda", batch_size=8)
    assert dict(two[2].curves["loss"]) == pytest.approx(dict(one[2].curves["loss"]), rel=0.05)
