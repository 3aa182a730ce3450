"""A sweep at a glance: quality against latency, and its students beside the shortcuts."""

import io
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from slimgate.core.reports.report import ModelReport, Report

_BLUE, _BROWN, _GREY = "#2463b5", "#a9670f", "#666666"
_LEAST_SPAN = 1.0  # This is in points.


def plot_sweep(reports: dict[str, Report]) -> bytes:
    draw_sweep(reports).savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return buffer.getvalue()


def draw_sweep(reports: dict[str, Report]) -> Figure:
    panels = [_plot_quality, _plot_shortcuts] if any(x.shortcuts for x in reports.values()) else [_plot_quality]
    figure = Figure(figsize=(3 + 5 * len(panels), 4.8), layout="constrained")
    for axes, plot in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        plot(axes, reports)
        axes.margins(0.2, 0.25)
        axes.grid(alpha=0.3)
    figure.axes[0].set_xlim(left=0)
    figure.suptitle(f"On {next(iter(reports.values())).hardware}", size=10, parse_math=False)
    return figure


def frontier(points: list[tuple[float, float]], less_is_better: bool) -> list[tuple[float, float]]:
    """Keeps the points of (latency, quality) that no other beats in both, from the fastest."""
    sign, best = -1 if less_is_better else 1, list[tuple[float, float]]()
    for latency, quality in sorted(points, key=lambda point: (point[0], -sign * point[1])):
        if not best or sign * quality > sign * best[-1][1]:
            best.append((latency, quality))
    return best


def _plot_quality(axes: Axes, reports: dict[str, Report]) -> None:
    measure = _measure(list(reports.values()))

    def point(model: ModelReport, agreement: float) -> tuple[float, float]:
        shares = {"top-1 (%)": model.accuracy or 0, "agreement (%)": agreement}
        return model.median_ms, 100 * shares[measure] if measure in shares else model.perplexity or model.score or 0

    for index, (name, report) in enumerate(_distinct(reports)):
        label = f"{name}\n{report.speedup:.2f}×, {report.precision}" + ("" if report.target_met else ", missed")
        style = {"marker": "o", "color": _BLUE, "markerfacecolor": _BLUE if report.target_met else "white"}
        _mark(axes, point(report.student, report.agreement), label, index % 2 == 1, **style)
    # One point for each teacher and workload that the sweep has.
    teachers = {(str(x.workload), x.teacher.parameters, point(x.teacher, 1)[1]): x.teacher for x in reports.values()}
    for teacher in teachers.values():
        _mark(axes, point(teacher, 1), "teacher", True, marker="s", color=_BROWN)
    points = [point(x.student, x.agreement) for x in reports.values()] + [point(x, 1) for x in teachers.values()]
    best = frontier(points, less_is_better=measure == "perplexity")
    axes.plot(*zip(*best, strict=True), color=_BLUE, alpha=0.35, zorder=1)
    if measure != "perplexity":  # Or hundredths of a point would fill the plot.
        middle = sum(axes.dataLim.intervaly) / 2
        axes.update_datalim([(best[0][0], middle + side * _LEAST_SPAN / 2) for side in (-1, 1)])
    axes.set(xlabel="median latency (ms)", ylabel=measure, title="The frontier, on the reporting split")


def _plot_shortcuts(axes: Axes, reports: dict[str, Report]) -> None:
    """Shortcuts are never scored on the reporting split."""
    _mark(axes, (1, 0), "teacher", True, marker="s", color=_BROWN)
    for name, report in _distinct(reports):
        if report.history:
            _mark(axes, (report.speedup, report.history[-1].after.kl), name, False, marker="o", color=_BLUE)
    for name, shortcut in {x.name: x for report in reports.values() for x in report.shortcuts}.items():
        _mark(axes, (shortcut.speedup, shortcut.kl), name, True, marker="^", color=_GREY)
    distance_name = next(iter(reports.values())).held_out_header[-1]
    axes.set(xlabel="speed-up", ylabel=f"{distance_name} from the teacher", title="Beside shortcuts, on held-out data")


def _distinct(reports: dict[str, Report]) -> list[tuple[str, Report]]:
    """Lists the distinct results, from the fastest.

    Targets that the precision alone meets share one file and its timing, and so one label.
    """
    names: dict[tuple[float, float, bool], list[str]] = {}
    for name, report in reports.items():
        names.setdefault((report.student.median_ms, report.kl, report.target_met), []).append(name)
    return [("\n".join(names[key]), reports[names[key][0]]) for key in sorted(names)]


def _measure(reports: list[Report]) -> str:
    if all(report.student.perplexity is not None for report in reports):
        return "perplexity"
    if reports[0].student.own_score is not None and all(x.metric == reports[0].metric for x in reports):
        return str(reports[0].metric)
    return "top-1 (%)" if all(x.student.accuracy is not None for x in reports) else "agreement (%)"


def _mark(axes: Axes, point: tuple[float, float], label: str, above: bool, **style: Any) -> None:
    axes.plot(*point, markersize=8, linestyle="", **style)
    offset, side = ((0, 9), "bottom") if above else ((0, -9), "top")
    axes.annotate(label, point, offset, textcoords="offset points", ha="center", va=side, parse_math=False)
