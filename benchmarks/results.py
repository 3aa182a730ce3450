"""Put the figures of a part into docs/results.md."""

import statistics
from typing import Any

from matplotlib.figure import Figure

from benchmarks.common import RESNETS, RUNS, read
from benchmarks.magnitude import training_seconds
from benchmarks.page import DOCS, Page, table
from slimgate.core.base.hardware import identify_hardware

_RESNETS, _TRANSFORMERS = "ResNets", "Transformers"
_PEER = "Torch-Pruning"


def record(part: str, result: Any) -> None:
    page = Page()
    sections = {
        "peer": ("The peer's trials", _peer_trials),
        "targets": ("Hitting the target", _targets),
        "cost-model": ("Cost model on unseen plans", _cost_model),
        "ablation": ("Ablation: ResNet-18 at 2×, on 600 held-out training images", _ablation),
        "blocks": ("Ablation of block dropping", _ablation),
        "zoo": ("The timm zoo", _zoo),
        "toolbox-resnet": ("The options on ResNet-18 at 2×", _toolbox),
        "toolbox-batches": ("Batch sizes on ResNet-18 at 2×", _toolbox),
        "toolbox-vit": ("The options on ViT-B at 1.5× and effort 0.5", _toolbox),
        "sizes": ("Large data", _sizes),
        "smollm": ("The language model", _language_model),
    }
    if part in sections:
        title, render = sections[part]
        page.set_section(title, f"On {_cpu()}.\n\n{render(result)}")
    if part in RUNS:
        seconds = {step: f"{value:.0f}" for step, value in result["report"]["step_seconds"].items()}
        page.set_row("Seconds for each step", {"run": RUNS[part].title, **seconds})
    if part in RESNETS or part == "peer":
        page.set_row(_RESNETS, _resnet_row(part, result))
        _plot(page.rows(_RESNETS))
    elif part.removesuffix("-magnitude") in RUNS:
        page.set_row(_TRANSFORMERS, _transformer_row(part, result))


def _cpu() -> str:
    hardware = identify_hardware()
    features = [name for name in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if name in hardware.features]
    return f"{hardware.cpu.split()[0].removesuffix('(R)')}, {hardware.cores} cores, {', '.join(features[-1:])}"


def _resnet_row(part: str, result: dict[str, Any]) -> dict[str, str]:
    ours = part != "peer"
    report = (result if ours else read("resnet18-2x"))["report"]
    figures = report | report["student"] if ours else result
    return {
        "run": RUNS[part].title if ours else f"{RUNS['resnet18-2x'].title}, by {_PEER}",
        "teacher": f"{100 * report['teacher']['accuracy']:.1f}",
        "top-1": f"{100 * figures['accuracy']:.1f}",
        "speed-up": f"{figures['speedup']:.2f}×",
        "independent timing": f"{result['independent_speedup']:.2f}×" if ours else "",
        "agreement": f"{100 * figures['agreement']:.1f}",
        "time": f"{result['seconds'] / 60:.1f} min",
        "memory": f"{result['peak_bytes'] / 1e9:.1f} GB" if ours else "",
        "cached run": f"{result['cached_seconds']:.0f} s" if ours else "",
        "CPU": _cpu(),
    }


def _transformer_row(part: str, result: dict[str, Any]) -> dict[str, str]:
    def quality(figures: dict[str, Any]) -> str:
        return (
            f"perplexity {figures['perplexity']:.1f}" if figures["perplexity"] else f"{100 * figures['accuracy']:.1f}"
        )

    run = part.removesuffix("-magnitude")
    ours, report = run == part, read(run)["report"]
    return {
        "run": RUNS[run].title + ("" if ours else ", by magnitude"),
        "teacher": quality(report["teacher"]),
        "student": quality(report["student"] if ours else result["quality"]),
        "speed-up": f"{(report if ours else result)['speedup']:.2f}×",
        "precision": report["precision"],
        "training": f"{(training_seconds(report) if ours else result['seconds']) / 60:.1f} min",
        "whole run": f"{result['seconds'] / 60:.1f} min" if ours else "",
        "memory": f"{result['peak_bytes'] / 1e9:.1f} GB" if ours else "",
        "CPU": _cpu(),
    }


def _language_model(result: dict[str, Any]) -> str:
    report, generation = result["report"], result["generation"]
    rows = (
        [role, f"{x['prefill_ms']:.0f} ms", f"{x['decode_ms']:.1f} ms", f"{100 * x['accuracy']:.1f}"]
        for role, x in ((role, report[role]) for role in ("teacher", "student"))
    )
    return (
        f"{table(['SmolLM2', 'prefill of 128 tokens', 'decoding the 128th', 'next-token top-1'], rows)}\n\n"
        f"On {report['samples']:,} tokens, the student is {report['kl']:.2f} from the teacher in KL, and their first "
        f"choices agree for {report['agreement']:.0%}. In greedy generation, {generation['same']} of "
        f"{generation['tokens']} tokens are the same in PyTorch and in ONNX Runtime."
    )


def _toolbox(result: dict[str, Any]) -> str:
    header = ["option", "steps", "time", "speed-up", "top-1", "held-out KL", "zeros", "compressed"]
    rows = (
        [
            *(x["option"], x["steps"], f"{x['seconds']:.0f} s" if x["seconds"] else "", f"{x['speedup']:.2f}×"),
            *(
                f"{100 * x['accuracy']:.1f}",
                f"{abs(x['kl']):.3f}",
                f"{x['zeros']:.0%}",
                f"{x['compressed_bytes'] / 1e6:.1f} MB",
            ),
        ]
        for x in result["rows"]
    )
    if "throughput" not in result:
        return table(header, rows)
    trials = result["throughput"]["trials"]
    rates = ", ".join(f"{x['batch_size']}: {x['samples_per_second']:.0f} ({x['median_ms']:.0f} ms)" for x in trials)
    return f"{table(header, rows)}\n\nThe default's samples per second on one thread, by batch size: {rates}."


def _sizes(result: dict[str, Any]) -> str:
    (small, large), (first, again) = result["peak_bytes"].values(), result["seconds"]
    return (
        f"A short run of ResNet-18 peaks at {small / 1e9:.2f} GB on Imagewoof, and at {large / 1e9:.2f} GB "
        f"on ten times as many files ({large / small - 1:+.0%}).\n"
        f"A folder of {result['files']:,} small images is fingerprinted in {first:.0f} s, and again in {again:.1f} s."
    )


def _peer_trials(peer: dict[str, Any]) -> str:
    trials = ", ".join(f"{rate}: {kl:.2f}" for rate, kl in peer["trial_kl"].items())
    return f"Held-out KL by learning rate: {trials}. It then took {peer['steps']} steps at {peer['learning_rate']:g}."


def _cost_model(errors: dict[str, list[float]]) -> str:
    rows = ([name, len(e), f"{statistics.median(e):.1%}", f"{max(e):.1%}"] for name, e in errors.items())
    return table(["precision", "plans", "median error", "largest error"], rows)


def _targets(rows: list[dict[str, Any]]) -> str:
    return table(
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
    return table(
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
    return f"{summary}\n\n{table(header, map(cells, rows))}"


def _plot(rows: list[list[str]]) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()

    def point(label: str, latency: float, accuracy: str, style: str) -> None:
        axes.plot(latency, float(accuracy), style, markersize=8)
        axes.annotate(label, (latency, float(accuracy)), xytext=(6, -10), textcoords="offset points", fontsize=9)

    for name, accuracy in {title.partition(",")[0]: teacher for title, teacher, *_ in rows}.items():
        point(name, 1, accuracy, "ks")
    for title, _, accuracy, speedup, *_ in rows:
        point(title, 1 / float(speedup.rstrip("×")), accuracy, "C1^" if _PEER in title else "C0o")
    axes.set(
        xlim=(0, 1.15), xlabel="latency as a share of its teacher's, ONNX Runtime CPU, batch 1", ylabel="top-1 (%)"
    )
    axes.margins(y=0.1)
    axes.grid(alpha=0.3)
    axes.set_title("Imagewoof at 160 px: teachers (squares), slimgate (circles), peer (triangle)", fontsize=10)
    figure.savefig(DOCS / "accuracy-latency.png", dpi=110)
