"""`make gpu-check`, rehearsed in part on the CPU. `make test-image` rehearses all of it."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from benchmarks import gpu_check
from benchmarks.card import idle_share, watching
from slimgate.core.base.plugins import TASKS

BLOCKER = """
import socket, sys
sys.modules.update(dict.fromkeys(["zenml", "mlflow"]))
socket.getaddrinfo = None
"""


@pytest.mark.slow
def test_the_rehearsal_needs_no_network_zenml_or_mlflow(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BLOCKER)
    options = f"OPTIONS=--rehearse --only cnn llama reranking --minutes 40 --out {tmp_path / 'check.json'}"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(["make", "gpu-check", options], cwd=Path(__file__).parents[2], env=environment, check=True)

    found = json.loads((tmp_path / "check.json").read_text())
    assert (found["card"], found["gpu_idle"], found["failed"]) == (None, None, {})
    assert found["skipped"]["test_pytorch_is_timed_by_cuda_events"] == "needs a CUDA device"
    runs = {(run["model"], run["precision"]): run for run in found["runs"]}
    for family in ("cnn", "llama"):
        ways = [x["timed_by"] for x in found["timings"] if (x["model"], x["precision"]) == (family, "fp32")]
        assert ways == ["ONNX Runtime", "PyTorch"]
        assert runs[family, "fp32"]["step_seconds"]["kd_finetune"] >= 0
        # On so small a model, int8 may be no gain.
        assert (family, "int8") in runs or "no gain" in found["skipped"][f"{family} in int8"]
    assert [(job["job"], job["metric"]) for job in found["jobs"]] == [("reranking", "MAP")]


def test_every_task_that_is_served_on_a_card_is_tried():
    assert {name for name in TASKS.names() if not TASKS[name].writes_text} <= set(gpu_check.JOBS)


@pytest.mark.slow
def test_what_does_not_fit_into_the_time_is_listed_as_skipped():
    found = gpu_check.check("cpu", ["bert", "limit"], minutes=0)
    assert found["runs"] == []
    for part in ("the remaining tests", "bert in fp32", "bert in int8 by PyTorch", "limit"):
        assert found["skipped"][part].startswith("stopped after")


def test_idleness_is_read_from_nvidia_smi_and_split_by_stage(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '100\\n[N/A]\\n50\\n0\\n'\nexec sleep 60\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with watching("0") as readings:
        while len(readings) < 3:
            time.sleep(0.01)
    assert idle_share(readings, 0, time.time()) == 0.5

    run = {"start": 100, "step_seconds": {"load_teacher": 2, "kd_finetune": 2, "benchmark": 1}}
    gpu_check.add_idleness(run, [(99, 1.0), (101, 0.0), (102.5, 1.0), (103.5, 0.8), (104.5, 0.2)])
    assert (run["gpu_idle"], run["gpu_idle_while_distilling"]) == (0.5, 0.1)
