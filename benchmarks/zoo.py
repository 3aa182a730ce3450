"""One model of many families of timm and torchvision, with random weights: it shrinks correctly, or it is refused."""

import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.page import Cells, Lines
from benchmarks.results import ZOO
from slimgate.core import InputError, load
from slimgate.core.base.plugins import TASKS
from slimgate.core.config.recipe import ModelConfig, PruningConfig
from slimgate.core.data.batch import IMAGES
from slimgate.core.feeding.effort import count_macs, count_work
from slimgate.core.feeding.inference import recalibrate_batchnorm
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.models.source import locate_teacher
from slimgate.core.pruning.checks import check_supported, surgery_error
from slimgate.core.runtimes.export import export_onnx, exporter_of
from slimgate.core.runtimes.onnx_runtime import open_session
from slimgate.core.structure.limits import Limits
from slimgate.core.tasks.plugin import TeacherOptions

_OF_TORCHVISION = (
    *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s", "googlenet", "inception_v3"),
    *("maxvit_t", "mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small", "regnet_y_400mf", "resnet18"),
    *("shufflenet_v2_x0_5", "squeezenet1_1", "swin_t", "swin_v2_t", "vgg11", "vit_b_32"),
)
MODELS = [
    *("resnext50_32x4d", "seresnet50", "regnety_008", "mobilenetv2_100"),
    *("mobilenetv3_large_100", "efficientnet_b0", "convnext_atto", "convnextv2_atto"),
    *("densenet121", "vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224", "deit3_small_patch16_224"),
    *("swin_tiny_patch4_window7_224", "cs3darknet_s", "convit_tiny", "coat_lite_tiny"),
    *("dla34", "dpn68", "edgenext_xx_small", "efficientformer_l1"),
    *("ese_vovnet19b_dw", "fasternet_t0", "fastvit_t8", "ghostnet_100"),
    *("hardcorenas_a", "hgnetv2_b0", "hrnet_w18_small", "inception_next_atto"),
    *("inception_v3", "legacy_seresnet18", "legacy_xception", "levit_128s"),
    *("mambaout_femto", "mixer_s32_224", "mobilenetv4_conv_small", "mobileone_s0"),
    *("nf_regnet_b0", "pit_ti_224", "poolformer_s12", "pvt_v2_b0"),
    *("repghostnet_050", "repvit_m0_9", "res2net50_48w_2s", "resnest14d"),
    *("resnetv2_18", "rexnet_100", "selecsls42", "skresnet18"),
    *("starnet_s050", "tiny_vit_5m_224", "visformer_tiny", "xcit_nano_12_p16_224"),
    *(f"torchvision:{name}" for name in _OF_TORCHVISION),
]
_TOLERANCE = 1e-4
_REMARK = "left whole, or the refusal"


def shrink(name: str, _data: Path) -> Lines:
    """A worker prunes and saves. This process, which has not built the model, loads it again."""
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        line, error = pool.submit(_prune, name, Path(root)).result()
        if error is not None:
            error = np.max([error, *_reload_errors(Path(root))])
            line |= {"outcome": "shrinks" if error <= _TOLERANCE else "**wrong**", "largest error": f"{error:.0e}"}
    yield ZOO, {"model": name} | line


def _prune(name: str, folder: Path) -> tuple[Cells, float | None]:
    warnings.simplefilter("ignore")
    try:
        source = locate_teacher(ModelConfig(id=name, pretrained=False))
        teacher, _ = TASKS[source.architecture.task].load_teacher(source, TeacherOptions())
        _randomise(teacher)
        teacher = check_supported(teacher)
    except InputError as error:
        return {"outcome": "refused", _REMARK: str(error)}, None
    structure, work = teacher.structure, count_work(teacher)
    limits = Limits(structure, PruningConfig())
    plan = limits.random_plan(np.random.default_rng(1), 0.6)
    pruned, inputs = export_onnx(teacher.pruned(plan), exporter="auto"), teacher.example(1)
    pruned.save(folder)
    with torch.no_grad():
        np.savez(folder / "example.npz", inputs=inputs.tensors[IMAGES], logits=pruned.model(*inputs))
    whole, smallest = (count_macs(work, structure.fractions(each)) for each in ({}, limits.smallest_plan()))
    reasons = list(structure.left_whole.values())
    remark = f"{len(reasons)}, such as for {reasons[0]}" if reasons else ""
    exporter = "torch.export" if exporter_of(pruned.onnx) == "auto" else "TorchScript"
    line = {"MACs that can go": f"{1 - smallest / whole:.0%}", "exporter": exporter, _REMARK: remark}
    return line, surgery_error(teacher, plan)


@torch.no_grad()
def _randomise(teacher: Bundle) -> None:
    """New models start many scales at zero, and their signal fades with depth. Both would hide a wrong slice."""
    torch.manual_seed(0)
    for name, parameter in teacher.model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.numel() == max(parameter.shape, default=1):
            parameter.uniform_(0.2, 0.6)
        elif not parameter.any():
            parameter.normal_(0, 0.02)
    recalibrate_batchnorm(teacher.model, [teacher.example(4)])


@torch.no_grad()
def _reload_errors(folder: Path) -> list[float]:
    example, session = np.load(folder / "example.npz"), open_session(OnnxFile(folder), "cpu", 1)
    inputs, logits = example["inputs"], example["logits"]
    outputs = (load(folder)(torch.from_numpy(inputs)).numpy(), session.run(None, {IMAGES: inputs})[0])
    return [float(abs(y - logits).max() / abs(logits).max()) for y in outputs]
