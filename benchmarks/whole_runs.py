"""The command line, each time in a new workspace."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from benchmarks.common import IMAGENET_RUNS, RESNET18, RESNET_RUNS, RUNS, WORK, quality
from benchmarks.generation import generate_greedily
from benchmarks.independent import independent_speedup
from benchmarks.load import SPIN, beside
from benchmarks.page import Cells, Lines, percent
from benchmarks.results import IMAGENET, RESNETS, TRANSFORMERS
from slimgate.core import load
from slimgate.core.structure.form import Form

SLIMGATE = str(Path(sys.executable).with_name("slimgate"))
_PROMPTS = ["The history of the city begins", "In 1990 , the band released", "She was born in", "The main reason is"]
_NEW_TOKENS = 32
_TRAINING_STEPS = ("build_gated_student", "lagrangian_train", "export_pruned", "kd_finetune")


class Outcome(NamedTuple):
    status: int
    seconds: float
    peak_bytes: int
    report: dict[str, Any] | None  # It is None if the machine was too busy to time on.


def new_folder(name: str) -> Path:
    shutil.rmtree(WORK / name, ignore_errors=True)
    (WORK / name).mkdir(parents=True)
    return WORK / name


def run_slimgate(folder: Path, keys: dict[str, Any], *flags: str) -> Outcome:
    outcome = _run_even_if_busy(folder, keys, *flags)
    if not outcome.report:
        raise SystemExit("The machine was too busy to time on. Run this row again when it is idle.")
    return outcome


def _run_even_if_busy(folder: Path, keys: dict[str, Any], *flags: str) -> Outcome:
    settings = [part for key, value in keys.items() for part in ("--set", f"{key}={json.dumps(value)}")]
    command, start = [SLIMGATE, "run", *flags, *settings], time.perf_counter()
    with subprocess.Popen(command, cwd=folder) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds, status, path = time.perf_counter() - start, os.waitstatus_to_exitcode(status), folder / "out/report.json"
    if status not in (0, 3, 75):
        raise SystemExit(f"{' '.join(command)} failed.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Outcome(status, seconds, peak_bytes, json.loads(path.read_text()) if path.exists() else None)


def whole_run(name: str, data: Path) -> Lines:
    run, folder = RUNS[name], new_folder(name)
    _, seconds, peak_bytes, report = run_slimgate(folder, run.keys(data))
    steps, student, speedup = report["step_seconds"], quality(report["student"]), f"{report['speedup']:.2f}×"
    line = {"run": run.title, "teacher": quality(report["teacher"]), "memory": f"{peak_bytes / 1e9:.1f} GB"}
    line["form"] = str(Form.model_validate(report["form"]))
    training = f"{sum(steps[step] for step in _TRAINING_STEPS) / 60:.1f} min"
    if name in IMAGENET_RUNS:
        line |= {"top-1": student, "speed-up": speedup, "precision": report["precision"]}
        line |= {"independent timing": _time_again(run.model, folder)} if run.model.startswith("timm/") else {}
        yield IMAGENET, line | {"training": training, "time": f"{seconds / 60:.1f} min"}
    elif name in RESNET_RUNS:
        line |= {"top-1": student, "speed-up": speedup, "independent timing": _time_again(run.model, folder)}
        line |= {"agreement": percent(report["agreement"]), "training": training, "time": f"{seconds / 60:.1f} min"}
        yield RESNETS, line | {"cached run": f"{run_slimgate(folder, run.keys(data)).seconds:.0f} s"}
    else:
        line |= {"student": student, "speed-up": speedup, "precision": report["precision"]}
        yield TRANSFORMERS, line | {"training": training, "whole run": f"{seconds / 60:.1f} min"}
    if report["student"]["perplexity"]:
        likeness = {"KL": f"{report['kl']:.2f}", "agreement": f"{report['agreement']:.0%}"}
        likeness |= {"tokens scored": f"{report['samples']:,}", "same tokens": _compare_generation(folder / "out")}
        yield "The language model", _language_cells("teacher", report)
        yield "The language model", _language_cells("student", report) | likeness


def imagenet_run(spinning: int, effort: float, data: Path) -> Lines:
    folder = new_folder(f"imagenet-{spinning}")
    with beside(spinning, SPIN):
        outcome = _run_even_if_busy(
            folder, {"effort": effort}, "--model", RESNET18, "--data", str(data / "imagenet1k"), "--speedup", "2"
        )
    line = {
        "spinning processes": spinning,
        "effort": effort,
        "exit status": outcome.status,
        "time": f"{outcome.seconds / 60:.1f} min",
    }
    if report := outcome.report:
        line |= {
            "precision": report["precision"],
            "teacher": quality(report["teacher"]),
            "top-1": quality(report["student"]),
            "drop (95% interval)": "{:.1f} ({:.1f} to {:.1f})".format(report["drop"], *report["drop_interval"]),
            "reported": f"{report['speedup']:.2f}×",
            "timed again idle": _time_again(RESNET18, folder),
        }
    yield "A whole run beside other work", line if report else line | {"reported": "too busy"}


def _time_again(teacher: str, folder: Path) -> str:
    return f"{independent_speedup(teacher, (folder / 'out/model.onnx').read_bytes()):.2f}×"


def _language_cells(role: str, report: dict[str, Any]) -> Cells:
    return {
        "SmolLM2": role,
        "prefill of 128 tokens": f"{report[role]['prefill_ms']:.0f} ms",
        "decoding the 128th": f"{report[role]['decode_ms']:.1f} ms",
        "next-token top-1": percent(report[role]["accuracy"]),
    }


def _compare_generation(bundle: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(bundle)
    prompts = tokenizer(_PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    expected = load(bundle).generate(**prompts, max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=None)
    onnx = (bundle / "model.onnx").read_bytes()
    actual = generate_greedily(onnx, prompts.input_ids.numpy(), prompts.attention_mask.numpy(), _NEW_TOKENS)
    same = actual[:, -_NEW_TOKENS:] == expected[:, -_NEW_TOKENS:].numpy()
    return f"{same.sum()} of {same.size}"
