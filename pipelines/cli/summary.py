"""The table at the end of a run."""

import shlex
from pathlib import Path

from rich.console import Console

from slimgate.core.reports.report import Report, side_by_side
from slimgate.pipelines.cli.options import DEFAULT_WORKSPACE
from slimgate.pipelines.cli.terminal import print_table
from slimgate.pipelines.workspace import Workspace
from slimgate.steps.faults import tracking_address


def print_summary(report: Report, out: Path, workspace: str) -> None:
    rows = [*side_by_side(report.teacher, report.student), ("agreement", "", f"{report.agreement:.1%}")]
    header = ("", f"teacher ({report.baseline_precision})", f"student ({report.precision})")
    print_table(header, rows, right=(1, 2))
    if report.shortcuts:
        print_table(report.shortcut_header, report.beside_shortcuts(), right=(1, 2, 3, 4))
    if report.start and report.start.changes is not None:
        print(f"Start:    {report.start.what_changed} {report.start.why}".rstrip())
    if report.origin:
        print(f"Done:     {report.origin.summary}")
    low, high = report.speedup_interval
    print(f"Speed-up: {report.speedup:.2f}× (95% interval {low:.2f} to {high:.2f}) on {report.workload}")
    if report.precision_speedup is not None:
        print(f"          {report.precision_alone} gives {report.precision_speedup:.2f}×")
    print(f"Drop:     {report.drop_in_words} on {report.samples:,} samples")
    for line in report.further_in_words():
        print(f"          {line}")
    if report.requests:
        print(f"Scope:    {report.requests}")
    if report.throughput:
        print(f"Batches:  {report.throughput}")
    print_verdict(report.missed)
    if report.missing_levers:
        print(f"Note:     {report.missing_levers}")
    for warning in report.warnings:
        print(f"Warning:  {warning}")
    # When the champion is kept, most steps only pass that on, so a count of them would mislead.
    if not (report.start and report.start.route == "kept"):
        cached = sum(outcome == "cached" for outcome in report.steps.values())
        print(f"Steps:    {len(report.steps) - cached} ran, {cached} cached")
    name = "model.gguf" if report.workload.runtime == "llama.cpp" else "model.onnx"
    print(f"Files:    {out / name}, with the rest of the bundle, report.html and report.json")
    if report.promotion:
        print(f"Registry: {report.registered_model}, {report.promotion.decision}: {report.promotion.reason}")
    print(f"MLflow:   {where_to_look(workspace)}")
    print(f"Next:     {report.next_step}")


def print_verdict(missed: list[str]) -> None:
    text, style = (f"MISSED: {'; '.join(missed)}", "bold red") if missed else ("met", "green")
    Console(markup=False, highlight=False, emoji=False, soft_wrap=True).print(f"Target:   {text}", style=style)


def where_to_look(workspace: str) -> str:
    if not Workspace.at(workspace).holds_mlflow:
        return tracking_address()
    option = "" if workspace == DEFAULT_WORKSPACE else f" --workspace {shlex.quote(workspace)}"
    return f"open it with `slimgate ui{option}`"
