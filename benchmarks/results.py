"""Put a row's lines on the page, and renew the summaries and the plot that follow from them."""

from matplotlib.figure import Figure

from benchmarks import page
from benchmarks.page import Cells, Lines, number

RESNETS, TRANSFORMERS, ZOO, LOAD = "ResNets", "Transformers", "The zoo", "Verdicts under load"
IMAGENET = "ImageNet"
TASKS, LLAMA_CPP = "Other tasks", "A language model on llama.cpp"


def record(row: str, lines: Lines) -> None:
    """Nothing is written unless the row runs to its end."""
    stamp, sections = page.stamp(row), {}
    for title, cells in lines:
        print(cells, flush=True)
        sections.setdefault(title, []).append(cells | stamp)
    for title, new in sections.items():
        old = page.read_lines(title)
        place = [*(line["row"] for line in old), row].index(row)
        merged = [*old[:place], *new, *(line for line in old[place:] if line["row"] != row)]
        summarise = {ZOO: _zoo_summary, LOAD: _load_summary}.get(title)
        page.write_lines(title, merged, summarise(merged) if summarise else None)
        if title == LLAMA_CPP:
            _plot_frontier(merged)


def to_match(title: str, row: str, column: str) -> tuple[Cells, float, str]:
    """For a rival: slimgate's line, of a seed that ran on this CPU if any; the seconds in `column`; else a remark."""
    seeds = [line for line in page.read_lines(title) if line["row"].partition("-seed")[0] == row]
    ours = max(seeds, key=lambda line: (line["CPU"] == page.this_cpu(), line["row"] == row))
    return ours, 60 * number(ours[column]), "" if ours["CPU"] == page.this_cpu() else ", matched to another CPU"


def _zoo_summary(lines: list[Cells]) -> str:
    halved = sum(number(line.get("MACs that can go") or "0") >= 50 for line in lines)
    count = [line["outcome"] for line in lines].count
    return (
        f"{len(lines)} models: {count('shrinks')} shrink correctly, {count('refused')} are refused and "
        f"{count('**wrong**')} are wrong. {halved} can shed half their work."
    )


def _load_summary(lines: list[Cells]) -> str:
    excesses = [number(line["over idle"]) for line in lines if line["over idle"]]
    largest = f" The largest excess over the idle figure is {max(excesses):+.1f}%." if excesses else ""
    return f"{len(excesses)} of {len(lines)} timings ended, and the others found the machine too busy.{largest}"


def _plot_frontier(lines: list[Cells]) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for tool, style in (("slimgate", "C0o"), ("llama-quantize", "C1^")):
        files = [line for line in lines if line["file"].startswith(tool)]
        points = [(number(line["speed-up"]), number(line["KL"])) for line in files]
        axes.plot([speedup for speedup, _ in points], [kl for _, kl in points], style, markersize=9, label=tool)
        for line, point in zip(files, points, strict=True):
            name = line["file"].removeprefix(tool).removeprefix(",").replace(" at ", "target ").strip()
            axes.annotate(name, point, xytext=(8, -3), textcoords="offset points", fontsize=9)
    axes.set(xlabel="speed-up over F32, decoding on one thread", ylabel="KL from the teacher (lower is better)")
    axes.margins(0.2, 0.1)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    axes.set_title("SmolLM2-135M on llama.cpp", fontsize=11)
    figure.savefig(page.PAGE.with_name("frontier.png"), dpi=110)
