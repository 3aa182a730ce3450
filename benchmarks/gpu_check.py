"""Run the GPU tests, compress four families, search and try each task. It needs no network, ZenML or MLflow."""

import argparse
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import onnxruntime
import torch

from benchmarks.card import Readings, idle_share, lack_of, watching
from benchmarks.gpu_jobs import WAYS, precisions
from benchmarks.gpu_tasks import JOBS

FAMILIES = ("cnn", "vit", "bert", "llama")
_ROOT = Path(__file__).parents[1]
_AROUND_SECONDS = 20  # This process needs them for its imports, and for ending.
_JOBS_FOR_A_FAMILY = 6  # So many jobs get the time of one family.
_PROVIDERS = {"ONNX Runtime": "CUDA", "CUDA graphs": "CUDA", "TensorRT": "TensorRT"}


def run_for(seconds: float, *arguments: str | Path) -> int | None:
    """Python's exit status, or None if it was stopped. In a process of its own, a crash or a hang costs one part."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
    with subprocess.Popen([sys.executable, *arguments], cwd=_ROOT, env=environment, process_group=0) as process:
        try:
            return process.wait(max(0, seconds))
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then still writes what it has.
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_tests(seconds: float, folder: Path, found: dict[str, Any]) -> None:
    path = folder / "tests.xml"
    status = run_for(seconds, "-m", "pytest", "-q", "tests/gpu", "-m", "not slow", f"--junitxml={path}")
    for case in ElementTree.parse(path).findall(".//testcase[@name]") if path.exists() else ():
        if (outcome := case.find("*[@message]")) is None:
            found["tests_passed"] += 1
        else:
            found["skipped" if outcome.tag == "skipped" else "failed"][case.get("name")] = outcome.get("message")
    if status is None:
        found["skipped"]["the remaining tests"] = f"stopped after {seconds:.0f} s"
    elif status and not found["failed"]:
        found["failed"]["the tests"] = f"pytest ended with status {status}"


def run_family(family: str, ways: list[str], seconds: float, folder: Path, found: dict[str, Any]) -> None:
    path = folder / f"{family}.jsonl"
    path.touch()
    status = run_for(seconds, "-m", "benchmarks.gpu_jobs", path, family, found["device"], *ways)
    left = dict.fromkeys(itertools.product(precisions(family, found["device"]), [None, *ways]))
    for line in map(json.loads, path.read_text().splitlines()):
        key = line["precision"], line.get("timed_by")
        if "refused" in line:
            left[key] = line["refused"]
        else:
            del left[key]
            found["timings" if key[1] else "runs"].append(line)
    ending = {None: f"stopped after {seconds:.0f} s", 0: "there is no student"}.get(status, "its process failed")
    for (precision, way), refusal in left.items():
        found["skipped"][f"{family} in {precision}" + (f" by {way}" if way else "")] = refusal or ending
    if status:
        found["failed"][family] = f"its process ended with status {status}; the log has the cause"


def run_jobs(names: list[str], way: str, seconds: float, folder: Path, found: dict[str, Any]) -> None:
    """These are short, so they share a process."""
    path = folder / "jobs.jsonl"
    path.touch()
    status = run_for(seconds, "-m", "benchmarks.gpu_tasks", path, found["device"], WAYS[way]["runtime"], *names)
    lines = {line["job"]: line for line in map(json.loads, path.read_text().splitlines())}
    for name in names:
        if name not in lines and status is None:
            found["skipped"][name] = f"stopped after {seconds:.0f} s"
        elif failure := lines.get(name, {"failed": f"its process ended with status {status}"}).get("failed"):
            found["failed"][name] = failure
        else:
            found["jobs"].append(lines[name])


def add_idleness(run: dict[str, Any], readings: Readings) -> None:
    start, seconds = run.pop("start"), run["step_seconds"]
    ends = dict(zip(seconds, itertools.accumulate(seconds.values()), strict=True))
    run["gpu_idle"] = idle_share(readings, start, start + sum(seconds.values()))
    end = start + ends["kd_finetune"]
    run["gpu_idle_while_distilling"] = idle_share(readings, end - seconds["kd_finetune"], end)


def check(device: str, parts: list[str], minutes: float) -> dict[str, Any]:
    start, on_card = time.time(), device == "cuda"
    found: dict[str, Any] = {
        "device": device,
        "card": torch.cuda.get_device_name() if on_card else None,
        "versions": {"torch": torch.__version__, "cuda": torch.version.cuda, "onnxruntime": onnxruntime.__version__},
        **{"tests_passed": 0, "runs": [], "jobs": [], "timings": [], "skipped": {}, "failed": {}},
    }
    for way, provider in _PROVIDERS.items():
        if (on_card or way != "ONNX Runtime") and (lack := lack_of(provider) if on_card else "this is a rehearsal"):
            found["skipped"][way] = lack
    ways = [way for way in WAYS if way not in found["skipped"]]

    families, jobs = ([part for part in parts if part in kind] for kind in (FAMILIES, JOBS))

    def share_of_the_rest(sharers: float) -> float:
        return (start + 60 * minutes - _AROUND_SECONDS - time.time()) / sharers

    watch = watching(str(torch.cuda.get_device_properties(0).uuid)) if on_card else nullcontext([])
    with tempfile.TemporaryDirectory() as folder, watch as readings:
        run_tests(share_of_the_rest(len(families) + len(jobs) / _JOBS_FOR_A_FAMILY + 1), Path(folder), found)
        if jobs:
            seconds = share_of_the_rest(1 + len(families) * _JOBS_FOR_A_FAMILY / len(jobs))
            run_jobs(jobs, ways[0], seconds, Path(folder), found)
        for number, family in enumerate(families):
            run_family(family, ways, share_of_the_rest(len(families) - number), Path(folder), found)
    for run in found["runs"]:
        add_idleness(run, readings)
    return found | {"gpu_idle": idle_share(readings, start, time.time()), "seconds": round(time.time() - start)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parts = [*FAMILIES, *JOBS]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="default: all")
    parser.add_argument("--minutes", type=float, default=20, help="what does not fit is stopped, and listed as skipped")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU with tiny models, and int8 for fp16")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch finds no CUDA device on this machine. --rehearse runs the same steps on the CPU.")
    with arguments.out.open("w") as file:
        found = check("cpu" if arguments.rehearse else "cuda", arguments.only, arguments.minutes)
        json.dump(found, file, indent=2)
    ended = len(found["runs"]) + len(found["jobs"])
    print(
        f"{found['tests_passed']} tests passed and {ended} runs ended; {len(found['skipped'])} parts "
        f"were skipped and {len(found['failed'])} failed. {arguments.out} has the figures."
    )
    return bool(found["failed"] or not ended)


if __name__ == "__main__":
    sys.exit(main())
