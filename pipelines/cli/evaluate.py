"""Score a stored model on other data."""

import argparse

from slimgate.pipelines.cli.options import add_bundle_options, add_set_option, bundle_folder, read_set_option
from slimgate.pipelines.cli.terminal import print_table

_CLASSES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_options(parser)
    meaning = "its test or val split is scored, or else all of it, but no sample that the model was made with"
    parser.add_argument("--data", metavar="PATH", required=True, help=meaning)
    add_set_option(parser, "how to read the data: data.text_column=review")


def execute(arguments: argparse.Namespace) -> None:
    settings = {"data.path": arguments.data} | read_set_option(arguments)
    with bundle_folder(arguments) as folder:
        from slimgate.core.models.scores import Quality
        from slimgate.core.reports.report import side_by_side
        from slimgate.core.run.recheck import earlier_report, evaluate_stored

        scores, report = evaluate_stored(folder, settings), earlier_report(folder)
    if arguments.json:
        print(scores.model_dump_json(indent=2))
        return
    made = report.student if report else Quality()
    earlier = {row[0]: row[1] for row in side_by_side(made)}
    rows = [(title, value, earlier.get(title)) for title, value in side_by_side(scores)]
    then = {name: f"{share:.1%}" for name, share in (made.per_class or {}).items()}
    weakest = sorted((scores.per_class or {}).items(), key=lambda item: item[1])[:_CLASSES_SHOWN]
    rows += [(f"  {name}", f"{share:.1%}", then.get(name)) for name, share in weakest]
    print_table(("", f"on these {scores.samples:,} samples", "when it was made"), rows, right=(1, 2))
