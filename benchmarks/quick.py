"""Three short runs against their reference in docs/results.md. The exit status is 1 if quality or speed was lost."""

import argparse
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from benchmarks import page
from benchmarks.common import DISTILBERT, IMAGE_SIZE, RESNET18
from benchmarks.page import Cells, number, percent
from slimgate.core import compress

REFERENCE = "The reference of the quick benchmark"
_TARGET, _OVERSHOOT = 2, 1.15
_IMAGES = {"workload.image_size": IMAGE_SIZE, "refit.rounds": 1, "refit.samples": 128, "benchmark.pairs": 120}
_TEXTS = {"refit.rounds": 1, "refit.samples": 512, "benchmark.pairs": 30}
_SEARCH = {"target.speedup": _TARGET, "importance.samples": 128, "search.steps": 25, "search.batch_size": 8}
_SEARCHED = "ResNet-18, 2×, fp32"
# A plain ratio gives the same plan on every CPU, and a search does not.
RUNS = {
    "ResNet-18, ratio 0.3, int8": (RESNET18, "imagewoof", "int8", _IMAGES | {"plain.ratio": 0.3, "finetune.steps": 80}),
    "DistilBERT, ratio 0.4, fp32": (DISTILBERT, "sst2", "fp32", _TEXTS | {"plain.ratio": 0.4, "finetune.steps": 40}),
    _SEARCHED: (RESNET18, "imagewoof", "fp32", _IMAGES | _SEARCH | {"finetune.steps": 20}),
}


def measure(run: str, data: Path) -> Cells:
    (model, folder, precision, settings), start = RUNS[run], time.perf_counter()
    report = compress(model, data / folder, precision=precision, settings=settings).report
    line = {"run": run, "KL": f"{report.kl:.4f}", "top-1": percent(report.student.accuracy)}
    return line | {"speed-up": f"{report.speedup:.3f}×", "time": f"{time.perf_counter() - start:.0f} s"}


def judge(line: Cells, references: list[Cells]) -> Iterator[Cells]:
    """Against this CPU's reference. Without one, against another's, in the figures that no CPU changes."""
    reference = max((x for x in references if x["run"] == line["run"]), key=lambda x: x["CPU"] == line["CPU"])
    same_cpu, searched = reference["CPU"] == line["CPU"], line["run"] == _SEARCHED
    kl, top1, speedup, seconds = (number(reference[figure]) for figure in ("KL", "top-1", "speed-up", "time"))
    slack = 2 if searched else 1  # Noise in the profile changes the plan.
    bounds = {
        "KL": (0, kl * (1 + 0.15 * slack)) if same_cpu or not searched else None,
        "top-1": (top1 - 2 * slack, 100) if same_cpu or not searched else None,
        "speed-up": (_TARGET, _TARGET * _OVERSHOOT) if searched else (0.9 * speedup, 100) if same_cpu else None,
        "time": (0, seconds * (1 + 0.25 * slack)) if same_cpu else None,
    }
    for figure, allowed in bounds.items():
        cells = {"run": line["run"], "figure": figure, "now": line[figure], "reference": reference[figure]}
        if allowed:
            verdict = "ok" if allowed[0] <= number(line[figure]) <= allowed[1] else "LOSS"
            yield cells | {"allowed": "{:.4g} to {:.4g}".format(*allowed), "verdict": verdict}
        else:
            yield cells | {"allowed": "", "verdict": "not judged: another CPU"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--record", action="store_true", help="make these runs the reference for this CPU")
    arguments = parser.parse_args()
    references, stamp, lines = page.read_lines(REFERENCE), page.stamp("quick"), []
    if not arguments.record and not {line["run"] for line in references} >= set(RUNS):
        parser.error("docs/results.md has no reference for these runs; --record (RECORD=1 for make) writes one")
    warnings.simplefilter("ignore")
    for run in RUNS:
        print(f"== {run}", flush=True)
        lines.append(measure(run, arguments.data) | stamp)
    if arguments.record:
        page.write_lines(REFERENCE, lines + [x for x in page.read_lines(REFERENCE) if x["CPU"] != stamp["CPU"]])
        print(page.table(lines))
        return
    verdicts = [verdict for line in lines for verdict in judge(line, references)]
    print(page.table(verdicts))
    if losses := [f"{x['figure']} of {x['run']}" for x in verdicts if x["verdict"] == "LOSS"]:
        raise SystemExit(f"Worse than allowed: {'; '.join(losses)}.")


if __name__ == "__main__":
    main()
