"""The command line, each time in a new workspace."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.common import RESNETS, RUNS, WORK
from benchmarks.generation import generate_greedily
from benchmarks.independent import independent_speedup
from slimgate.core import load

_PROMPTS = ["The history of the city begins", "In 1990 , the band released", "She was born in", "The main reason is"]
_NEW_TOKENS = 32


def whole_run(name: str, data: Path) -> dict[str, Any]:
    run, folder = RUNS[name], WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    assignments = [f"{key}={json.dumps(value)}" for key, value in run.keys(data).items()]
    command = [str(Path(sys.executable).with_name("slimgate")), "run", "--set", *assignments]
    seconds, peak_bytes = measure_command(command, folder)
    report = json.loads((folder / "out" / "report.json").read_text())
    result = {"report": report, "seconds": seconds, "peak_bytes": peak_bytes}
    if name in RESNETS:
        result["cached_seconds"] = measure_command(command, folder)[0]
        result["independent_speedup"] = independent_speedup(run.model, (folder / "out" / "model.onnx").read_bytes())
    if report["student"]["perplexity"]:
        result["generation"] = _compare_generation(folder / "out")
    return result


def _compare_generation(bundle: Path) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(bundle)
    prompts = tokenizer(_PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    expected = load(bundle).generate(**prompts, max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=None)
    onnx = (bundle / "model.onnx").read_bytes()
    actual = generate_greedily(onnx, prompts.input_ids.numpy(), prompts.attention_mask.numpy(), _NEW_TOKENS)
    same = actual[:, -_NEW_TOKENS:] == expected[:, -_NEW_TOKENS:].numpy()
    return {
        "same": int(same.sum()),
        "tokens": same.size,
        "texts": tokenizer.batch_decode(actual, skip_special_tokens=True),
    }


def measure_command(command: list[str], folder: Path) -> tuple[float, int]:
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        raise RuntimeError(f"{' '.join(command)} failed.")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
