"""Show how fast a model can get at what loss, with no training. A later run reuses the measurements."""

import argparse
from typing import TYPE_CHECKING

from slimgate.core.base.errors import InputError
from slimgate.pipelines.cli import options
from slimgate.pipelines.cli.terminal import print_table
from slimgate.pipelines.libraries import importing, own_the_terminal

if TYPE_CHECKING:
    from slimgate.core.config.recipe import Recipe
    from slimgate.core.reports.exploration import Exploration

# A recipe's own target, budget and ways of training play no part.
# A limit that every model keeps asks for the whole frontier.
_UNSET = ("target.speedup", "target.latency_ms", "target.max_perplexity_rise", "time_budget", "sparsity", "masked")
_NO_TARGET = dict.fromkeys(_UNSET) | {"target.max_drop": 99}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser)
    options.add_precision_option(parser)
    options.add_set_option(parser, "any recipe key: workload.batch_size=8")
    options.add_verbose_option(parser)
    options.add_json_option(parser)
    options.add_workspace_option(parser)


def execute(arguments: argparse.Namespace) -> None:
    recipe = _read_recipe(arguments)
    own_the_terminal(arguments.verbose)
    with importing():
        from slimgate.pipelines.workspace import Workspace

    workspace = Workspace.at(arguments.workspace)
    workspace.activate()
    with importing():
        from slimgate.pipelines.exploration import PLOT, explore

    exploration = explore(recipe, workspace)
    if arguments.json:
        print(exploration.model_dump_json(indent=2))
    else:
        _print(exploration)
        print(f"Plot:     {workspace.root / PLOT}")
        print("Next:     `slimgate run` with the same options, and --speedup or --max-drop")


def _read_recipe(arguments: argparse.Namespace) -> "Recipe":
    from slimgate.pipelines.recipes import load_recipe

    given = options.read_flags(arguments, options.SOURCE_FLAGS | {"precision": "precision"})
    given |= options.read_set_option(arguments)
    if idle := [key for key in given if key in _NO_TARGET or key.partition(".")[0] in _UNSET]:
        raise InputError(f"explore measures the whole frontier, so it takes no {idle[0]}. `slimgate run` does.")
    recipe = load_recipe(arguments.recipe, given | _NO_TARGET)
    if recipe.plain.enabled:
        raise InputError("plain.ratio asks for one model, so there is nothing to explore.")
    return recipe


def _print(exploration: "Exploration") -> None:
    header = ["", "model", "speed-up", "drop", "95% interval", "largest drop", "perplexity", "divergence", "training"]
    rows = [
        [
            str(number),
            point.name,
            f"{point.speedup:.2f}×",
            f"{point.drop:.1f}",
            "{:.1f} to {:.1f}".format(*point.drop_interval) if point.drop_interval else "",
            f"{point.largest_drop:.1f}" if point.largest_drop > point.drop else "",
            f"{point.perplexity_rise:+.1f}%" if point.perplexity_rise else "",
            f"{point.kl:.3f}",
            "would improve it" if point.training_helps else "",
        ]
        for number, point in enumerate(exploration.frontier, start=1)
    ]
    # Some columns are for embedders or language models alone.
    shown = [column for column in range(len(header)) if any(row[column] for row in rows)]
    cells = ([row[column] for column in shown] for row in rows)
    print_table([header[column] for column in shown], cells, right=range(2, len(shown) - 1))
    teacher = "" if exploration.teacher_score is None else f", where the teacher has {exploration.teacher_score:.1f}"
    print(f"Drop:     points of {exploration.metric} on {exploration.samples:,} held-out samples{teacher}")
