"""Write docs/results.md and its plot from the saved results."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.common import read
from benchmarks.whole_runs import RUNS
from slimgate.core.hashing import library_versions

_DOCS = Path(__file__).parents[1] / "docs"
HEADLINE = ("resnet18-2x", "resnet50-2x", "peer")  # The page needs these at least.
_PLOT = "accuracy-latency.png"
_TITLES = {
    "resnet18-2x": "ResNet-18, 2×, fp32",
    "resnet18-4x": "ResNet-18, 4×, auto",
    "resnet18-int8": "ResNet-18, int8 alone",
    "resnet50-2x": "ResNet-50, 2×, fp32",
}


def write_results(missing: list[str]) -> None:
    """`missing` names the parts that have not run. The page says so, and leaves their figures out."""
    runs, peer = {name: read(name) for name in RUNS if name not in missing}, read("peer")
    hardware = runs["resnet18-2x"]["report"]["hardware"]
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    sections = [
        "# Results",
        "`make benchmark` writes this page. [Benchmarks](benchmarks.md) gives the method and what follows from it.",
        f"Hardware: {hardware['cpu']}, {hardware['cores']} cores ({', '.join(hardware['features'])}). {versions}.",
        *([f"These parts have no figures yet: {', '.join(missing)}."] if missing else []),
        "## Accuracy at a measured speed-up",
        _whole_runs(runs, peer),
        f"The peer took {peer['steps']} steps at a learning rate of {peer['learning_rate']:g}. Held-out KL of its "
        "trials, by rate: " + ", ".join(f"{rate}: {kl:.2f}" for rate, kl in peer["trial_kl"].items()) + ".",
        f"![Top-1 against latency]({_PLOT})",
        "## Seconds for each step",
        _step_seconds(runs),
    ]
    for name, title, render in (
        ("targets", "Hitting the target", _targets),
        ("cost-model", "Cost model on unseen plans", _cost_model),
        ("ablation", "Ablation: ResNet-18 at 2×, on 600 held-out training images", _ablation),
        ("blocks", "Ablation of block dropping", _ablation),
        ("zoo", "The timm zoo", _zoo),
    ):
        if name not in missing:
            sections += [f"## {title}", render(read(name))]
    (_DOCS / "results.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    _plot(runs, peer)


def _cost_model(errors: dict[str, list[float]]) -> str:
    rows = ([name, len(e), f"{statistics.median(e):.1%}", f"{max(e):.1%}"] for name, e in errors.items())
    return _table(["precision", "plans", "median error", "largest error"], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def _whole_runs(runs: dict[str, Any], peer: dict[str, Any]) -> str:
    def row(title: str, teacher: float, figures: dict[str, Any], seconds: float) -> list[str]:
        shares = (teacher, figures["accuracy"], figures["agreement"])
        return [title, *(f"{100 * x:.1f}" for x in shares), f"{seconds / 60:.1f} min", f"{figures['speedup']:.2f}×"]

    rows = []
    for name, run in runs.items():
        report = run["report"]
        rows.append(
            [
                *row(_TITLES[name], report["teacher"]["accuracy"], report | report["student"], run["seconds"]),
                f"{run['independent_speedup']:.2f}×",
                f"{run['peak_bytes'] / 1e9:.1f} GB",
                f"{run['cached_seconds']:.0f} s",
            ]
        )
    teacher = runs["resnet18-2x"]["report"]["teacher"]["accuracy"]
    rows.insert(1, [*row("the same by Torch-Pruning", teacher, peer, peer["seconds"]), "", "", ""])
    header = ["run", "teacher", "top-1", "agreement", "time", "speed-up", "independent timing", "memory", "cached run"]
    return _table(header, rows)


def _step_seconds(runs: dict[str, Any]) -> str:
    seconds = [run["report"]["step_seconds"] for run in runs.values()]
    return _table(
        ["step", *map(_TITLES.get, runs)], ([step, *(f"{s[step]:.0f}" for s in seconds)] for step in seconds[0])
    )


def _targets(rows: list[dict[str, Any]]) -> str:
    return _table(
        ["target", "seed", "reported", "independent timing", "past the target"],
        (
            [
                f"{row['target']:g}×",
                row["seed"],
                f"{row['reported']:.2f}×",
                f"{row['independent']:.2f}×",
                f"{row['independent'] / row['target'] - 1:+.1%}",
            ]
            for row in rows
        ),
    )


def _ablation(rows: list[dict[str, Any]]) -> str:
    return _table(
        ["variant", "speed-up", "blocks dropped", "KL", "agreement", "top-1"],
        (
            [
                row["variant"],
                f"{row['speedup']:.2f}×",
                row["dropped_blocks"],
                f"{row['holdout_kl']:.3f}",
                f"{100 * row['holdout_agreement']:.1f}",
                f"{100 * row['holdout_accuracy']:.1f}",
            ]
            for row in rows
        ),
    )


def _zoo(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> list[Any]:
        if "refused" in row:
            return [row["model"], "refused", "", "", row["refused"].replace("|", "/")]
        error = max(row["surgery_error"], row["reload_error"], row["onnx_error"])
        whole = f"{row['left_whole']}, such as for {row['first_reason']}" if row["left_whole"] else ""
        outcome = "shrinks" if row["correct"] else "**wrong**"
        return [row["model"], outcome, f"{row['removable_macs']:.0%}", f"{error:.0e}", whole]

    refused = sum("refused" in row for row in rows)
    summary = (
        f"{len(rows)} models of {len({row['family'] for row in rows})} families: "
        f"{sum(row.get('correct', False) for row in rows)} shrink correctly, {refused} are refused and "
        f"{sum(row.get('correct') is False for row in rows)} are wrong."
    )
    header = ["model", "outcome", "MACs that can go", "largest error", "left whole, or the refusal"]
    return f"{summary}\n\n{_table(header, map(cells, rows))}"


def _plot(runs: dict[str, Any], peer: dict[str, Any]) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    resnet18, resnet50 = (runs[name]["report"]["teacher"] for name in ("resnet18-2x", "resnet50-2x"))

    def point(teacher: dict[str, Any], speedup: float, accuracy: float, label: str, style: str) -> None:
        place = (teacher["median_ms"] / speedup, 100 * accuracy)
        axes.plot(*place, style, markersize=8)
        axes.annotate(label, place, xytext=(7, -3), textcoords="offset points", fontsize=9)

    point(resnet18, 1, resnet18["accuracy"], "ResNet-18", "ks")
    point(resnet50, 1, resnet50["accuracy"], "ResNet-50", "ks")
    point(resnet18, peer["speedup"], peer["accuracy"], "Torch-Pruning, ResNet-18, 2×", "C1^")
    for name, run in runs.items():
        report, teacher = run["report"], resnet50 if "resnet50" in name else resnet18
        point(teacher, report["speedup"], report["student"]["accuracy"], _TITLES[name], "C0o")
    axes.set(xscale="log", xlabel="median latency (ms), ONNX Runtime CPU, batch 1, one thread", ylabel="top-1 (%)")
    axes.set_xticks([5, 10, 20, 40, 80], ["5", "10", "20", "40", "80"])
    axes.minorticks_off()
    axes.margins(0.13)
    axes.grid(alpha=0.3)
    axes.set_title("Imagewoof at 160 px: teachers (squares), slimgate (circles), peer (triangle)", fontsize=10)
    figure.savefig(_DOCS / _PLOT, dpi=110)
