"""On OpenVINO: NNCF's int8 of a stock export, and then slimgate with that speed as its target."""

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
from benchmarks.page import Lines
from benchmarks.whole_runs import new_folder, run_slimgate
from slimgate.core.data.batch import IDS, IMAGES, MASK, TYPES, Inputs
from slimgate.core.models.feed import open_reader
from slimgate.core.serving.open_vino import library

TITLE = "OpenVINO"
_CALIBRATED = 300  # NNCF's default.
_ONE_THREAD = {"INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1, "INFERENCE_PRECISION_HINT": "f32"}


def compare_with_nncf(name: str, data: Path) -> Lines:
    folder, setting = new_folder(f"openvino-{name}"), Setting(data, name)
    example = _timed_inputs(setting)
    stock = _export_stock(RUNS[name].model, example, folder / "stock.onnx")
    quantized = _quantize(stock, setting, folder / "nncf.xml")
    speedup_of = partial(_independent_speedup, stock, example)
    theirs, scores = round(speedup_of(quantized), 2), _score(setting, stock, quantized)
    title = f"{RUNS[name].title.partition(',')[0].partition(' on ')[0]} on {RUNS[name].data}"
    line = {"run": f"{title}, NNCF", "metric": scores.student.metric, "teacher": f"{scores.teacher.score:.1f}"}
    line |= {"student": f"{scores.student.score:.1f}", "KL": f"{scores.kl:.4f}", "precision": "int8"}
    yield TITLE, line | {"independent timing": f"{theirs:.2f}×"}

    keys = RUNS[name].keys(data) | {"workload.runtime": "openvino", "precision": "auto"}
    status, seconds, _, report = run_slimgate(folder, keys | {"target.speedup": max(theirs, 1)})
    if not report:
        raise SystemExit("A timing was withheld. Run this row again on an idle machine.")
    line = {"run": f"{title}, slimgate", "metric": report["metric"]}
    line |= {role: f"{report[role]['score']:.1f}" for role in ("teacher", "student")}
    line |= {"KL": f"{report['kl']:.4f}", "precision": report["precision"]}
    line["independent timing"] = f"{speedup_of(folder / 'out/model.onnx'):.2f}×"
    line["verdict"] = f"{report['speedup']:.2f}×, {'missed' if status else 'met'}"
    yield TITLE, line | {"time": f"{seconds / 60:.1f} min"}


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


def _quantize(stock: Path, setting: Setting, path: Path) -> Path:
    openvino, os.environ["NNCF_CI"] = library(), "1"  # That turns its telemetry off.
    import nncf

    samples = [inputs.arrays() for inputs in setting.feed.inputs("calibration", _CALIBRATED, 1)]
    kind = None if IMAGES in samples[0] else nncf.ModelType.TRANSFORMER
    quantized = nncf.quantize(openvino.Core().read_model(stock), nncf.Dataset(samples), model_type=kind)
    openvino.save_model(quantized, path, compress_to_fp16=False)
    return path


def _compile(path: Path, settings: dict[str, Any]) -> Any:
    return library().Core().compile_model(path, "CPU", settings)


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
