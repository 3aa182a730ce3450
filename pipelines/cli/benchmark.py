"""Time a stored model on this machine, and check it against its latency target."""

import argparse

from slimgate.pipelines.cli.options import add_bundle_options, add_set_option, bundle_folder, read_set_option
from slimgate.pipelines.cli.terminal import print_table
from slimgate.pipelines.status import DONE, MISSED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_options(parser)
    add_set_option(parser, "another workload or target: workload.threads=4 target.latency_ms=5")


def execute(arguments: argparse.Namespace) -> int:
    settings = read_set_option(arguments)
    with bundle_folder(arguments) as folder:
        from slimgate.core.reports.report import side_by_side
        from slimgate.core.run.recheck import benchmark_stored, earlier_report
        from slimgate.pipelines.cli.summary import print_verdict

        timing, report = benchmark_stored(folder, settings), earlier_report(folder)
    if arguments.json:
        print(timing.model_dump_json(indent=2))
    else:
        models = {f"teacher ({timing.baseline_precision})": timing.teacher, "student": timing.student}
        models |= {"when it was made": report.student} if report else {}
        print_table(("", *models), side_by_side(*models.values()), right=(1, 2, 3))
        print(f"Speed-up: {timing.speedup:.2f}× on {timing.workload}; {timing.hardware}")
        if report:
            print(f"It was:   {report.speedup:.2f}× on {report.workload}; {report.hardware}")
        if timing.timing_warning:
            print(f"Warning:  {timing.timing_warning}")
        if timing.throughput:
            print_table(timing.throughput.HEADER, timing.throughput.rows(), right=range(4))
            print(f"Batches:  {timing.throughput}")
        if timing.target:
            print_verdict(timing.missed)
    return DONE if timing.target_met else MISSED
