"""What `slimgate explore` has found, as loss against speed."""

from matplotlib.figure import Figure

from slimgate.core.reports.exploration import Exploration

_BLUE = "#2463b5"


def draw_frontier(exploration: Exploration, title: str) -> Figure:
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes, points = figure.subplots(), exploration.frontier
    axes.plot([point.speedup for point in points], [point.drop for point in points], color=_BLUE, alpha=0.35)
    for number, point in enumerate(points, start=1):
        if point.drop_interval:
            axes.vlines(point.speedup, *point.drop_interval, color=_BLUE, alpha=0.35)
        label, fill = f"{number}. {point.name}", "white" if point.training_helps else _BLUE
        axes.plot(point.speedup, point.drop, "o", markersize=8, color=_BLUE, markerfacecolor=fill, label=label)
        axes.annotate(str(number), (point.speedup, point.drop), (7, 7), textcoords="offset points")
    axes.invert_yaxis()
    axes.margins(0.08, 0.12)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left", fontsize=9, title="Training would improve the hollow points", title_fontsize=9)
    axes.set_xlabel("speed-up")
    axes.set_ylabel(f"points of {exploration.metric} lost on held-out data (95% interval)", parse_math=False)
    axes.set_title(title, size=10, parse_math=False)
    return figure
