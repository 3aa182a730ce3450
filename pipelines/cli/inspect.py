"""Show what can be pruned in a model, where its time goes and how fast it can get."""

import argparse
from typing import TYPE_CHECKING

from slimgate.core.base.figures import in_ms
from slimgate.pipelines.cli.options import (
    add_json_option,
    add_set_option,
    add_workspace_option,
    open_tracking,
    read_set_option,
)
from slimgate.pipelines.cli.terminal import print_table
from slimgate.pipelines.libraries import own_the_terminal

if TYPE_CHECKING:
    from slimgate.core.run.inspection import Inspection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="as for `run --model`")
    parser.add_argument("--data", metavar="PATH", help="also say how a run would read this, and for which task")
    add_set_option(parser, "model.*, data.*, workload.*, pruning.* and profile.* keys: workload.image_size=160")
    add_json_option(parser)
    add_workspace_option(parser)


def execute(arguments: argparse.Namespace) -> None:
    own_the_terminal(verbose=False)
    if arguments.model.startswith("models:/"):
        open_tracking(arguments)
    settings = ({"data.path": arguments.data} if arguments.data else {}) | read_set_option(arguments)

    from slimgate.core.run.inspection import inspect_model

    inspection = inspect_model(arguments.model, settings)
    if arguments.json:
        print(inspection.model_dump_json(indent=2))
    else:
        _print(inspection)


def _print(inspection: "Inspection") -> None:
    if inspection.reading:
        print(*inspection.reading, sep="\n", end="\n\n")
    rows = [(site.name, site.kind, site.units, site.fewest, f"{site.time_share:.1%}") for site in inspection.sites]
    if rows:
        print_table(("site", "kind", "units", "fewest", "time"), rows, right=(2, 3, 4))
        print("A layer's time counts for each site that it reads, writes or lies in.\n")
    for name, reason in inspection.left_whole.items():
        print(f"Left whole: {name} ({reason})")
    print(f"Teacher:    {in_ms(inspection.teacher_ms)} on {inspection.workload}")
    if rows:
        print(f"Reachable:  {inspection.best_speedup:.1f}× in fp32, with every site at its fewest units")
    print("\nWith nothing pruned:")
    others = [(x.runtime, x.precision, f"{x.speedup:.2f}×") for x in inspection.alternatives]
    print_table(("runtime", "precision", "speed-up"), others, right=(2,))
