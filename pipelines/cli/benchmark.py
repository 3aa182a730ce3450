"""Time a stored model on this machine, and check it against its latency target."""

import argparse

from slimgate.pipelines.cli.bundles import add_bundle_options, bundle_folder
from slimgate.pipelines.cli.options import add_set_option, read_set_option
from slimgate.pipelines.cli.status import DONE, MISSED
from slimgate.pipelines.cli.terminal import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_options(parser)
    add_set_option(parser, "another workload or target: workload.threads=4 target.latency_ms=5")


def execute(arguments: argparse.Namespace) -> int:
    settings = read_set_option(arguments)
    with bundle_folder(arguments) as folder:
        from slimgate.core.output import read_report
        from slimgate.core.recheck import benchmark_stored
        from slimgate.core.report import side_by_side
        from slimgate.pipelines.cli.summary import print_verdict

        timing, report = benchmark_stored(folder, settings), read_report(folder)
    if arguments.json:
        print(timing.model_dump_json(indent=2))
    else:
        rows = side_by_side(timing.teacher, timing.student, report.student)
        print_table(("", "teacher (fp32)", f"student ({report.precision})", "when it was made"), rows, right=(1, 2, 3))
        for title, run in (("Speed-up:", timing), ("It was:  ", report)):
            print(f"{title} {run.speedup:.2f}× on {run.workload}; {run.hardware}")
        if timing.target.limits_latency:
            print_verdict(timing.missed)
    return DONE if timing.target_met else MISSED
