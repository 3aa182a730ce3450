"""Quality against latency, for the runs of a sweep."""

import io
from typing import Any

from matplotlib.figure import Figure

from slimgate.core.reports.report import ModelReport, Report

_BLUE, _BROWN = "#2463b5", "#a9670f"


def plot_sweep(reports: dict[str, Report]) -> bytes:
    first = next(iter(reports.values()))
    if all(report.student.perplexity is not None for report in reports.values()):
        measure = "perplexity"
    else:
        measure = "top-1 (%)" if all(x.student.accuracy is not None for x in reports.values()) else "agreement (%)"

    def quality(model: ModelReport, agreement: float) -> float | None:
        shares = {"top-1 (%)": model.accuracy or 0, "agreement (%)": agreement}
        return 100 * shares[measure] if measure in shares else model.perplexity

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()

    def mark(x: float, y: float | None, label: str, above: bool, **style: Any) -> None:
        axes.plot([x], [y or 0], markersize=8, linestyle="", **style)
        offset, side = ((0, 9), "bottom") if above else ((0, -9), "top")
        axes.annotate(label, (x, y or 0), offset, textcoords="offset points", ha="center", va=side, parse_math=False)

    by_latency = sorted(reports.items(), key=lambda item: item[1].student.median_ms)
    for index, (name, report) in enumerate(by_latency):
        label = f"{name}\n{report.speedup:.2f}×, {report.precision}" + ("" if report.target_met else ", missed")
        style = {"marker": "o", "color": _BLUE, "markerfacecolor": _BLUE if report.target_met else "white"}
        mark(report.student.median_ms, quality(report.student, report.agreement), label, index % 2 == 1, **style)
    # One point for each teacher and workload that the sweep has.
    teachers = {(str(x.workload), x.teacher.parameters, quality(x.teacher, 1)): x.teacher for x in reports.values()}
    for teacher in teachers.values():
        mark(teacher.median_ms, quality(teacher, 1), "teacher", True, marker="s", color=_BROWN)

    axes.set(xlabel="median latency (ms)", ylabel=measure)
    axes.set_title(f"On {first.hardware}", size=10, parse_math=False)
    axes.margins(0.15, 0.25)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
