import pytest
import torch

from slimgate.core import compress
from tests.support import ARCHITECTURES, BRIEF

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("runtime", ["onnxruntime", "pytorch"])
@pytest.mark.parametrize("kind", ["basic", "vit"])
def test_the_whole_job_runs_on_cuda(images, kind, runtime):
    name, args = ARCHITECTURES[kind]
    workload = {"workload.device": "cuda", "workload.runtime": runtime, "workload.batch_size": 2048}
    settings = BRIEF | workload | {"model.args": args, "device": "cuda"}
    report = compress(name, images, speedup=1.2, precision="fp32", settings=settings).report
    assert report.hardware.gpu
    assert report.student.parameters < report.teacher.parameters
    assert report.student.accuracy > 0.8
    assert report.student.peak_memory_bytes > 0
