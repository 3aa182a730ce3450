"""The table at the end of a run."""

import shlex
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from slimgate.core.report import Report
from slimgate.pipelines.cli.options import DEFAULT_WORKSPACE

# Title, field of the report, factor and format.
_ROWS = (
    ("top-1", "accuracy", 100, "{:.1f}%"),
    ("perplexity", "perplexity", 1, "{:.2f}"),
    ("prefill", "prefill_ms", 1, "{:.3g} ms"),
    ("decoding, one token", "decode_ms", 1, "{:.3g} ms"),
    ("latency, median", "median_ms", 1, "{:.3g} ms"),
    ("latency, p95", "p95_ms", 1, "{:.3g} ms"),
    ("samples per second", "samples_per_second", 1, "{:,.1f}"),
    ("peak memory", "peak_memory_bytes", 1e-6, "{:,.0f} MB"),
    ("file size", "size_bytes", 1e-6, "{:,.1f} MB"),
    ("parameters", "parameters", 1e-6, "{:,.2f} M"),
    ("MACs", "macs", 1e-6, "{:,.1f} M"),
)


def print_summary(report: Report, out: Path, workspace: str) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column()
    table.add_column("teacher (fp32)", justify="right")
    table.add_column(f"student ({report.precision})", justify="right")
    for title, field, factor, form in _ROWS:
        values = [getattr(model, field) for model in (report.teacher, report.student)]
        if None not in values:
            table.add_row(title, *(form.format(factor * value) for value in values))
    table.add_row("agreement", "", f"{report.agreement:.1%}")

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(table)
    low, high = report.speedup_interval
    console.print(f"Speed-up: {report.speedup:.2f}× (95% interval {low:.2f} to {high:.2f}) on {report.workload}")
    if report.precision_speedup is not None:
        console.print(f"          {report.precision} alone gives {report.precision_speedup:.2f}×")
    if report.target_met:
        console.print("Target:   met", style="green")
    else:
        console.print(f"Target:   MISSED: {'; '.join(report.missed)}", style="bold red")
    cached = sum(outcome == "cached" for outcome in report.steps.values())
    console.print(f"Steps:    {len(report.steps) - cached} ran, {cached} cached")
    console.print(f"Files:    {out / 'model.onnx'}, with the rest of the bundle and report.json")
    option = "" if workspace == DEFAULT_WORKSPACE else f" --workspace {shlex.quote(workspace)}"
    console.print(f"MLflow:   {report.registered_model}; open it with `slimgate ui{option}`")
