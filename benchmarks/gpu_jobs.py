"""The work of `gpu_check` for one family. Its models have random weights and its data is made up, so no download."""

import json
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from slimgate.core import InputError, compress
from slimgate.core.config.recipe import WEIGHTS_ONLY, Workload
from slimgate.core.measure.timer import export_for_timing, time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.run.recheck import unpruned
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.tuning import Tuning
from tests.support import ARCHITECTURES, BRIEF, COLOURS
from tests.texts import save_text_model, write_prose

# TensorRT is last, as its engines may take all the time that is left.
WAYS: dict[str, dict[str, Any]] = {
    "ONNX Runtime": {"runtime": "onnxruntime"},
    "CUDA graphs": {"runtime": "onnxruntime", "cuda_graphs": True},
    "PyTorch": {"runtime": "pytorch"},
    "TensorRT": {"runtime": "onnxruntime", "tensorrt": True},
}
_LAYERS = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 2048}
_TEXT_SIZES = {"bert": _LAYERS, "llama": _LAYERS | {"num_key_value_heads": 4}}
_IMAGE_MODELS = {"cnn": ("resnet18", {}), "vit": ("vit_small_patch16_224", {"depth": 4})}
_ON_A_CARD = {"finetune.steps": 60, "benchmark.pairs": 30, "pruning.multiple": 32, "workload.batch_size": 128}
_SPEEDUPS = {
    "fp32": 1.2,
    "fp16": 2.2,
    "int8": 1.2,
    "w8": 1.2,
    "w4": 1.2,
}  # Against fp32, so a lower precision gives part of it.
_PAIRS = 20


def prepare(family: str, folder: Path, small: bool) -> tuple[str | Path, Path, dict[str, Any]]:
    """The model, its data and its settings."""
    if family in _TEXT_SIZES:
        save_text_model(
            folder / "model", family, **({} if small else _TEXT_SIZES[family] | {"initializer_range": 0.04})
        )
        settings = {key: x for key, x in BRIEF.items() if not key.startswith(("model.", "train_teacher.", "workload."))}
        settings["finetune.label_loss"] = 0  # The text would teach the student what its random teacher does not know.
        return folder / "model", write_prose(folder / "prose.txt", 1500), settings | {"workload.sequence_length": 64}
    rng, side = np.random.default_rng(0), 40 if small else 400
    for name, colour in COLOURS.items():
        (folder / "photos" / name).mkdir(parents=True)
        for number in range(40 if small else 200):
            pixels = rng.normal(colour, 60, (side // 4, side // 4, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((side, side)).save(folder / "photos" / name / f"{number}.jpg")
    name, args = ARCHITECTURES[family.replace("cnn", "basic")] if small else _IMAGE_MODELS[family]
    return name, folder / "photos", BRIEF | {"model.args": args, "workload.image_size": 32 if small else 224}


def _time_on(bundle: Path, workload: Workload) -> dict[str, float]:
    student = Bundle.open(bundle)
    assert student.onnx is not None
    tuning = Tuning.first(workload) if workload.tensorrt else Tuning.of(student.onnx)
    if workload.tensorrt:
        student = export_for_timing(student, PrecisionPlan(name=student.precision, tuning=tuning))
    timing = time_against(export_baseline(unpruned(student.spec), workload.runtime, tuning), student, workload, _PAIRS)
    medians = {"teacher_ms": np.median(timing.baseline), "student_ms": np.median(timing.candidate)}
    return {name: round(float(value), 3) for name, value in (medians | {"speedup": timing.speedup}).items()}


def run_family(family: str, device: str, ways: list[str], folder: Path) -> Iterator[dict[str, Any]]:
    """It compresses for the first of `ways`, and times each result on all of them."""
    model, data, settings = prepare(family, folder, small=device == "cpu")
    settings |= _ON_A_CARD if device == "cuda" else {"workload.batch_size": 32}
    settings |= {"device": device, "workload.device": device, "workload.runtime": WAYS[ways[0]]["runtime"]}
    made = {}
    for precision in precisions(family, device):
        line, start = {"model": family, "precision": precision}, time.time()
        try:
            aim, phase = _SPEEDUPS[precision], {"workload.phase": "decode"} if precision in WEIGHTS_ONLY else {}
            report = compress(
                model, data, speedup=aim, precision=precision, out=folder / precision, settings=settings | phase
            ).report
        except InputError as refusal:
            yield line | {"refused": str(refusal)}
            continue
        made[precision] = report.workload
        yield line | {
            "start": start,
            "step_seconds": report.step_seconds,
            **report.model_dump(include={"target_met", "speedup", "precision_speedup", "agreement", "kl"}),
            "parameters": [report.teacher.parameters, report.student.parameters],
            "peak_memory_bytes": [report.teacher.peak_memory_bytes, report.student.peak_memory_bytes],
            "tuning": str(Tuning.of(Bundle.open(folder / precision).onnx)),
            "cpu_nodes": report.execution and report.execution.cpu_nodes,
        }
    for way in ways:
        for precision, workload in made.items():
            line = {"model": family, "precision": precision, "timed_by": way}
            workload = workload.model_copy(update=WAYS[way])
            try:
                if precision not in workload.precisions:
                    raise InputError(f"{way} has no {precision} on the {device}.")
                yield line | _time_on(folder / precision, workload)
            except InputError as refusal:
                yield line | {"refused": str(refusal)}


def precisions(family: str, device: str) -> list[str]:
    return [name for name in Workload(device=device).precisions if family == "llama" or name not in WEIGHTS_ONLY]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("slimgate").setLevel(logging.INFO)
    results, name, where, *present = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch, Path(results).open("w", buffering=1) as file:
        for found in run_family(name, where, present, Path(scratch)):
            file.write(json.dumps(found) + "\n")
