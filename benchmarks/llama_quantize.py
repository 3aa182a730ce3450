"""Whole runs for llama.cpp, beside the files of its own quantizer. All are timed and scored in llama.cpp."""

import ctypes
from collections import defaultdict
from pathlib import Path

import gguf
import torch

from benchmarks import results
from benchmarks.common import SMOLLM, Setting
from benchmarks.language import guess_last_words
from benchmarks.page import Cells, Lines, percent
from benchmarks.whole_runs import new_folder, run_slimgate
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.measure.timer import time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.model_file import GgufFile
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.serving.llama_cpp import library
from slimgate.core.structure.layers import on_inputs, weighted_layers

_SECTION, _RUNTIME = results.LLAMA_CPP, "llama.cpp"
_SETTINGS = {"workload.runtime": _RUNTIME, "workload.phase": "decode", "data.report_windows": 64}
_RIVALS, _AS_FAST_AS_Q4_0 = ("Q8_0", "Q4_K_M", "IQ4_NL", "Q4_0"), ("IQ4_NL", "Q4_0")
_CALIBRATED, _PAIRS = 64, 90


def beside_llama_quantize(data: Path) -> Lines:
    """slimgate's target is the speed-up of the Q4_0 file."""
    setting = Setting(data, "smollm-decode-2x", _SETTINGS)
    baseline, importance = export_baseline(setting.teacher, _RUNTIME), _importance_matrix(setting)
    for name in _RIVALS:
        rival = Bundle(baseline.model, baseline.spec, precision="w4", gguf=_quantized(baseline.gguf, name, importance))
        line = {"file": f"llama-quantize, {name}"} | _measured(setting, rival)
        yield _SECTION, line | (guess_last_words(rival, data) if name in _AS_FAST_AS_Q4_0 else {})
    yield from whole_run(float(line["speed-up"].removesuffix("×")), data, setting)


def whole_run(speedup: float, data: Path, setting: Setting | None = None) -> Lines:
    folder = new_folder(f"llama-cpp-{speedup:g}x")
    keys = {"model.id": SMOLLM, "data.path": str(data / "wikitext2"), "target.speedup": speedup}
    _, seconds, peak_bytes, report = run_slimgate(folder, keys | _SETTINGS)
    shipped, setting = Bundle.open(folder / "out"), setting or Setting(data, "smollm-decode-2x", _SETTINGS)
    line = {"file": f"slimgate at {speedup:g}×"} | _measured(setting, shipped) | guess_last_words(shipped, data)
    line["verdict"] = "{:.2f}× ({:.2f} to {:.2f})".format(report["speedup"], *report["speedup_interval"])
    line["weights kept"] = f"{report['student']['parameters'] / report['teacher']['parameters']:.0%}"
    yield _SECTION, line | {"time": f"{seconds / 60:.1f} min", "memory": f"{peak_bytes / 1e9:.1f} GB"}


def _measured(setting: Setting, shipped: Bundle) -> Cells:
    teacher = setting.teacher
    timing = time_against(export_baseline(teacher, _RUNTIME), shipped, setting.recipe.workload, _PAIRS)
    scores = evaluate(teacher, shipped, setting.reporting, "cpu", _RUNTIME)
    line = {"size": f"{shipped.gguf.size / 1e6:.0f} MB", "speed-up": f"{timing.speedup:.2f}×"}
    line |= {"perplexity": f"{scores.perplexity_rise:+.1f}%", "KL": f"{scores.kl:.3f}"}
    return line | {"recall": f"{percent(scores.student.recall)} of {percent(scores.teacher.recall)}"}


@torch.no_grad()
def _importance_matrix(setting: Setting) -> dict[str, torch.Tensor]:
    """The mean square of each layer's inputs, as llama-imatrix measures it, on the text that slimgate gets."""
    model, sums = setting.teacher.model.model, defaultdict(float)

    def add(name: str, x: torch.Tensor) -> None:
        sums[name] += x.square().mean((0, 1))

    with on_inputs(model, weighted_layers(model), add):
        for inputs in setting.feed.inputs("importance matrix", _CALIBRATED, 4):
            model(*inputs)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    found = {f"{names[name]}.weight": total / (_CALIBRATED / 4) for name, total in sums.items()}
    return found | {"token_embd.weight": found["output.weight"]}  # The two are tied.


def _quantized(source: GgufFile, name: str, importance: dict[str, torch.Tensor]) -> GgufFile:
    """Quantizes with the function that llama-quantize calls."""
    llama_cpp, file = library(), GgufFile()
    entries = (llama_cpp.llama_model_imatrix_data * (len(importance) + 1))()  # An empty one ends them.
    for entry, (tensor, values) in zip(entries, importance.items(), strict=False):
        entry.name, entry.size = tensor.encode(), len(values)
        entry.data = ctypes.cast(values.data_ptr(), ctypes.POINTER(ctypes.c_float))
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.imatrix = gguf.LlamaFileType[f"MOSTLY_{name}"], entries
    if llama_cpp.llama_model_quantize(bytes(source.path), bytes(file.path), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not write {name}.")
    return file
