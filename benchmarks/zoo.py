"""One model of each of many timm families, with random weights: it shrinks correctly, or it is refused."""

import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch

from slimgate.core import InputError, load
from slimgate.core.config.recipe import ModelConfig, PruningConfig
from slimgate.core.data.batch import IMAGES
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.modes import recalibrate_batchnorm
from slimgate.core.models.source import locate_teacher
from slimgate.core.models.work import count_macs, count_work
from slimgate.core.pruning.checks import check_supported, surgery_error
from slimgate.core.run.stages import load_teacher
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.onnx_runtime import open_session
from slimgate.core.structure.limits import Limits

MODELS = [
    "resnext50_32x4d",
    "seresnet50",
    "regnety_008",
    "mobilenetv2_100",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "convnext_atto",
    "convnextv2_atto",
    "densenet121",
    "vit_tiny_patch16_224",
    "deit_tiny_distilled_patch16_224",
    "deit3_small_patch16_224",
    "swin_tiny_patch4_window7_224",
    "cs3darknet_s",
    "convit_tiny",
    "coat_lite_tiny",
    "dla34",
    "dpn68",
    "edgenext_xx_small",
    "efficientformer_l1",
    "ese_vovnet19b_dw",
    "fasternet_t0",
    "fastvit_t8",
    "ghostnet_100",
    "hardcorenas_a",
    "hgnetv2_b0",
    "hrnet_w18_small",
    "inception_next_atto",
    "inception_v3",
    "legacy_seresnet18",
    "legacy_xception",
    "levit_128s",
    "mambaout_femto",
    "mixer_s32_224",
    "mobilenetv4_conv_small",
    "mobileone_s0",
    "nf_regnet_b0",
    "pit_ti_224",
    "poolformer_s12",
    "pvt_v2_b0",
    "repghostnet_050",
    "repvit_m0_9",
    "res2net50_48w_2s",
    "resnest14d",
    "resnetv2_18",
    "rexnet_100",
    "selecsls42",
    "skresnet18",
    "starnet_s050",
    "tiny_vit_5m_224",
    "visformer_tiny",
    "xcit_nano_12_p16_224",
]
_WORKERS = 2
_TOLERANCE = 1e-4


def sweep_zoo(models: list[str] = MODELS) -> list[dict[str, Any]]:
    """Workers prune and save. This process, which has built none of the models, loads them again."""
    rows = []
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(_WORKERS, context) as pool:
        for row in pool.map(_prune, models, (Path(root, name) for name in models)):
            if "refused" not in row:
                row |= _reload(Path(root, row["model"]))
                row["correct"] = max(row["surgery_error"], row["reload_error"], row["onnx_error"]) <= _TOLERANCE
            print(row, flush=True)
            rows.append(row)
    return rows


def _prune(name: str, folder: Path) -> dict[str, Any]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    row: dict[str, Any] = {"model": name, "family": timm.model_entrypoint(name).__module__.rpartition(".")[2]}
    try:
        source = locate_teacher(ModelConfig(id=name, pretrained=False))
        teacher, _ = load_teacher(source, [], input_size=None, keep_all_classes=True, train=False, seed=0)
        _randomise(teacher)
        check_supported(teacher)
    except InputError as error:
        return row | {"refused": str(error)}
    structure, work = teacher.structure, count_work(teacher)
    limits = Limits(structure, PruningConfig())
    plan = limits.random_plan(np.random.default_rng(1), 0.6)
    pruned, inputs = export_onnx(teacher.pruned(plan)), teacher.example(1)
    pruned.save(folder)
    with torch.no_grad():
        np.savez(folder / "example.npz", inputs=inputs.tensors[IMAGES], logits=pruned.model(*inputs))
    whole, smallest = (count_macs(work, structure.fractions(each)) for each in ({}, limits.smallest_plan()))
    return row | {
        "sites": len(limits.sites),
        "removable_macs": 1 - smallest / whole,
        "left_whole": len(structure.left_whole),
        "first_reason": next(iter(structure.left_whole.values()), ""),
        "surgery_error": surgery_error(teacher, plan),
    }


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
def _reload(folder: Path) -> dict[str, float]:
    example = np.load(folder / "example.npz")
    outputs = {
        "reload_error": load(folder)(torch.from_numpy(example["inputs"])).numpy(),
        "onnx_error": open_session((folder / "model.onnx").read_bytes(), "cpu", 1).run(
            None, {IMAGES: example["inputs"]}
        )[0],
    }
    return {name: float(abs(y - example["logits"]).max() / abs(example["logits"]).max()) for name, y in outputs.items()}
