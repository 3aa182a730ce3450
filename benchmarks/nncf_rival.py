"""On OpenVINO: NNCF's int8 of a stock export, beside slimgate's int8 and its run to a target."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers

from benchmarks.common import RUNS, Setting
from benchmarks.independent import Call, compare_calls
from benchmarks.page import Cells, Lines
from benchmarks.whole_runs import new_folder, run_slimgate
from slimgate.core.data.batch import IDS, IMAGES, MASK, TYPES, Inputs
from slimgate.core.feeding.feed import open_reader
from slimgate.core.serving.open_vino import library, shared_core

TITLE = "OpenVINO"
_CALIBRATED = 300  # NNCF's default.
# By default it gives 8 bits to most weights, on which a CPU without VNNI can overflow.
_NNCF = {"NNCF": None, "NNCF with 7-bit weights": "enable"}
_ONE_THREAD = {"INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1, "INFERENCE_PRECISION_HINT": "f32"}


def compare_with_nncf(name: str, data: Path) -> Lines:
    folder, setting, run = new_folder(f"openvino-{name}"), Setting(data, name), RUNS[name]
    example = _timed_inputs(setting)
    stock = _export_stock(run.model, example, folder / "stock.onnx")
    speedup_of, theirs = partial(_independent_speedup, stock, example), []
    title = f"{run.title.partition(',')[0].partition(' on ')[0]} on {run.data}"
    for tool, overflow_fix in _NNCF.items():
        quantized = _quantize(stock, setting, folder / "nncf.xml", overflow_fix)
        theirs.append(speedup_of(quantized))
        scores = _score(setting, stock, quantized)
        line = {"run": f"{title}, {tool}", "metric": scores.student.metric, "teacher": f"{scores.teacher.score:.1f}"}
        line |= {"student": f"{scores.student.score:.1f}", "KL": f"{scores.kl:.4f}", "precision": "int8"}
        yield TITLE, line | {"independent timing": f"{theirs[-1]:.2f}×"}

    # Where int8 is slower than the teacher, that is the better model at its speed, and slimgate refuses int8.
    ours = {"int8 alone": {"precision": "int8", "target.speedup": 1}} if max(theirs) > 1 else {}
    for how, keys in (ours | {f"target {run.speedup:g}×": {"precision": "auto"}}).items():
        folder = new_folder(f"openvino-{name}-{keys['precision']}")
        line = _run_on_openvino(folder, run.keys(data) | keys, speedup_of)
        yield TITLE, {"run": f"{title}, slimgate, {how}"} | line


def _run_on_openvino(folder: Path, keys: dict[str, Any], speedup_of: Callable[[Path], float]) -> Cells:
    status, seconds, _, report = run_slimgate(folder, keys | {"workload.runtime": "openvino"})
    line = {"metric": report["metric"]} | {role: f"{report[role]['score']:.1f}" for role in ("teacher", "student")}
    line |= {"KL": f"{report['kl']:.4f}", "precision": report["precision"]}
    line["independent timing"] = f"{speedup_of(folder / 'out/model.onnx'):.2f}×"
    line["verdict"] = f"{report['speedup']:.2f}×, {'missed' if status else 'met'}"
    return line | {"time": f"{seconds / 60:.1f} min"}


class _MeanPooled(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(name)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


def _timed_inputs(setting: Setting) -> dict[str, np.ndarray]:
    sample, rng = setting.feed.batch("timing", 0, 1).inputs, np.random.default_rng(0)
    if sample.mask is None:
        return sample.arrays()
    ids = rng.integers(1000, 20_000, (1, 128))
    return {IDS: ids, MASK: np.ones_like(ids), TYPES: np.zeros_like(ids)}


def _export_stock(name: str, example: dict[str, np.ndarray], path: Path) -> Path:
    model = timm.create_model(name.removeprefix("timm/"), pretrained=True) if IMAGES in example else _MeanPooled(name)
    axes = dict.fromkeys([0] if IMAGES in example else [0, 1], torch.export.Dim.DYNAMIC)
    pair = tuple(torch.from_numpy(array.repeat(2, 0)) for array in example.values())  # A size of 1 would be fixed.
    shapes = [axes] * len(pair)
    torch.onnx.export(model.eval(), pair, path, input_names=list(example), dynamic_shapes=shapes, verbose=False)
    return path


def _quantize(stock: Path, setting: Setting, path: Path, overflow_fix: str | None) -> Path:
    openvino, os.environ["NNCF_CI"] = library(), "1"  # That turns its telemetry off.
    import nncf

    samples = [inputs.arrays() for inputs in setting.feed.inputs("calibration", _CALIBRATED, 1)]
    kind = None if IMAGES in samples[0] else nncf.ModelType.TRANSFORMER
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix and nncf.OverflowFix(overflow_fix))
    model = shared_core().read_model(stock)
    quantized = nncf.quantize(model, nncf.Dataset(samples), model_type=kind, advanced_parameters=advanced)
    openvino.save_model(quantized, path, compress_to_fp16=False)
    return path


def _compile(path: Path, settings: dict[str, Any]) -> Any:
    return shared_core().compile_model(path, "CPU", settings)


def _independent_speedup(stock: Path, example: dict[str, np.ndarray], student: Path) -> float:
    def new_call(path: Path) -> Call:
        return partial(_compile(path, _ONE_THREAD).create_infer_request().infer, example, share_inputs=True)

    return compare_calls(partial(new_call, stock), partial(new_call, student))


def _score(setting: Setting, stock: Path, student: Path) -> Any:
    def predictor(path: Path) -> Callable[[Inputs], torch.Tensor]:
        model = _compile(path, {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda inputs: torch.from_numpy(model(inputs.arrays())[0])

    spec, expected, actual = setting.teacher.spec, predictor(stock), predictor(student)
    batches = open_reader(setting.reporting, spec, torch.device("cpu")).batches(setting.reporting.most_scored)
    return spec.task.score(((actual(x.inputs), expected(x.inputs), x.targets) for x in batches), spec.labels)
