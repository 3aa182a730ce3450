"""What `slimgate explore` finds, what a quality limit alone then ships, and what a sweep shares."""

import json
import subprocess
import time
from pathlib import Path

from benchmarks.common import RUNS, WORK, quality
from benchmarks.page import Lines
from benchmarks.whole_runs import SLIMGATE, new_folder, run_slimgate
from slimgate.core.structure.form import Form

# Each names a run, whose model and data it takes.
SUBJECTS = {"resnet18": "1k-resnet18-2x", "embedder": "embedder-2x"}
_TITLES = {"resnet18": "ResNet-18 on imagenet1k", "embedder": "MiniLM on stsb"}


def _source_flags(name: str, data: Path) -> list[str]:
    run = RUNS[SUBJECTS[name]]
    return ["--model", run.model, "--data", str(data / run.data)]


def explore(name: str, data: Path) -> Lines:
    folder, start = new_folder(f"explore-{name}"), time.perf_counter()
    command = [SLIMGATE, "explore", *_source_flags(name, data), "--json"]
    found = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)
    minutes = (time.perf_counter() - start) / 60
    for number, point in enumerate(found["frontier"]):
        line = {"teacher": _TITLES[name], "candidate": point["name"], "speed-up": f"{point['speedup']:.2f}×"}
        line |= {"held-out drop": f"{point['drop']:.1f}", "KL": f"{point['kl']:.3f}"}
        yield "Exploring", line | {"time": "" if number else f"{minutes:.1f} min"}


def sweep(data: Path) -> Lines:
    folder, start = new_folder("sweep"), time.perf_counter()
    flags = [*_source_flags("resnet18", data), "--speedup", "1.5,2,3,4"]
    subprocess.run([SLIMGATE, "sweep", *flags], cwd=folder, check=True)
    minutes = (time.perf_counter() - start) / 60
    for run in json.loads((folder / "out/sweep.json").read_text())["runs"]:
        report = json.loads((folder / "out" / run["folder"] / "report.json").read_text())
        line = {"target": f"{report['target']['speedup']:g}×", "speed-up": f"{report['speedup']:.2f}×"}
        line |= {"top-1": quality(report["student"]), "precision": report["precision"]}
        line |= {"form": str(Form.model_validate(report["form"]))}
        yield "A sweep", line | {"time": f"{sum(report['step_seconds'].values()) / 60:.1f} min"}
    yield "A sweep", {"target": "all four", "time": f"{minutes:.1f} min"}


def keep_limit(name: str, seed: int, data: Path) -> Lines:
    explored = WORK / f"explore-{name}"
    is_warm = seed == 0 and explored.is_dir()
    folder = explored if is_warm else new_folder(f"limit-{name}-{seed}")
    _, seconds, _, report = run_slimgate(folder, {"seed": seed}, *_source_flags(name, data), "--max-drop", "1")
    is_trained = any(step["name"] == "fine-tune" and not step["was_undone"] for step in report["history"])
    line = {"teacher": _TITLES[name], "seed": seed, "limit": "kept" if report["target_met"] else "**missed**"}
    line |= {"drop": f"{report['drop']:.2f}", "speed-up": f"{report['speedup']:.2f}×"}
    line["precision alone"] = f"{report['precision_speedup'] or 1:.2f}×"
    line["ships"] = f"{report['precision']}, {'trained' if is_trained else 'untrained'}"
    yield "A limit of one point", line | {"time": f"{seconds / 60:.1f} min" + (" after `explore`" if is_warm else "")}
