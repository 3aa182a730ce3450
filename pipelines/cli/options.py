"""Options that several subcommands share."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slimgate.core.base.errors import InputError, needs_extra
from slimgate.pipelines.libraries import importing, own_the_terminal

if TYPE_CHECKING:
    from slimgate.core.config.recipe import Recipe
    from slimgate.pipelines.cluster.deployment import Deployment

DEFAULT_WORKSPACE = ".slimgate"
SOURCE_FLAGS = {"model": "model.id", "data": "data.path"}
TARGET_FLAGS = {
    "speedup": "target.speedup",
    "latency_ms": "target.latency_ms",
    "max_drop": "target.max_drop",
    "precision": "precision",
    "time_budget": "time_budget",
}


def add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a YAML file, or a built-in name such as quickstart"
    )
    parser.add_argument(
        "--model",
        metavar="ID",
        help="a timm, Hugging Face or torchvision id, a folder, a checkpoint, an ONNX file or models:/…",
    )
    parser.add_argument("--data", metavar="PATH", help="a folder of images, or text files; on disk or in s3://")


def add_precision_option(parser: argparse.ArgumentParser, **more: Any) -> None:
    parser.add_argument(
        "--precision", metavar="P", help="fp32, bf16, fp16, int8, w8, w4 or auto (default: auto)", **more
    )


def add_verbose_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="also show the messages of ZenML and MLflow")


def add_recipe_options(parser: argparse.ArgumentParser, **of_targets: Any) -> None:
    add_source_options(parser)
    latency = parser.add_mutually_exclusive_group()
    latency.add_argument("--speedup", metavar="X", help="how many times faster than the teacher at fp32", **of_targets)
    latency.add_argument("--latency-ms", metavar="MS", help="the median latency of one batch", **of_targets)
    meaning = "top-1, or the task's metric, that may be lost; alone, it asks for the fastest model inside it"
    parser.add_argument("--max-drop", metavar="POINTS", help=meaning, **of_targets)
    add_precision_option(parser, **of_targets)
    parser.add_argument("--time-budget", metavar="T", help="how long the run may take: 20m, 1.5h", **of_targets)
    add_set_option(parser, "any recipe key: finetune.steps=500")
    add_verbose_option(parser)


def add_search_options(parser: argparse.ArgumentParser) -> None:
    ways = parser.add_mutually_exclusive_group()
    meaning = "search even if the champion still holds on the new data"
    ways.add_argument("--force-search", dest="search", action="store_const", const="always", help=meaning)
    meaning = "search, and take nothing over from the champion"
    ways.add_argument("--from-scratch", dest="search", action="store_const", const="from_scratch", help=meaning)


def add_out_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", default="out", help="receives the bundle and report (default: out)")


def add_workspace_option(parser: "argparse._ActionsContainer") -> None:
    meaning = "holds the cache and the runs (default: %(default)s)"
    parser.add_argument("--workspace", metavar="DIR", default=DEFAULT_WORKSPACE, help=meaning)


def add_set_option(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--set", metavar="KEY=VALUE", nargs="+", action="extend", default=[], help=meaning)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def at_least(least: int, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= 100_000:
            raise argparse.ArgumentTypeError(f"give a number from {least} to 100000")
        return value

    return number


def read_recipe(arguments: argparse.Namespace) -> "Recipe":
    from slimgate.pipelines.recipes import load_recipe

    keys = SOURCE_FLAGS | TARGET_FLAGS | ({"search": "promotion.search"} if "search" in arguments else {})
    return load_recipe(arguments.recipe, read_flags(arguments, keys) | read_set_option(arguments))


def read_flags(arguments: argparse.Namespace, keys: dict[str, str]) -> dict[str, Any]:
    return {key: value for flag, key in keys.items() if (value := getattr(arguments, flag)) is not None}


def read_set_option(arguments: argparse.Namespace) -> dict[str, Any]:
    from slimgate.pipelines.recipes import parse_yaml

    assignments = (split_assignment("--set", assignment) for assignment in arguments.set)
    return {key: parse_yaml(value, f"--set {key}") for key, value in assignments}


def split_assignment(flag: str, assignment: str) -> tuple[str, str]:
    key, equals, value = assignment.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{flag} takes KEY=VALUE, not {assignment!r}.")
    return key.strip(), value


def open_tracking(arguments: argparse.Namespace) -> None:
    """Opens MLflow for subcommands that work on the runs and models that it has already."""
    from slimgate.pipelines.workspace import Workspace

    own_the_terminal(verbose=False)
    Workspace.at(arguments.workspace).activate_for_reading()


def add_profile_option(parser: "argparse._ActionsContainer", required: bool = True) -> None:
    parser.add_argument("--on", metavar="PROFILE", required=required, help="the YAML file that describes a cluster")


def add_workspace_or_profile_option(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    add_workspace_option(where)
    add_profile_option(where, required=False)


@contextmanager
def on_cluster(arguments: argparse.Namespace, recipe: "Recipe | None" = None) -> Iterator["Deployment"]:
    """Within it, ZenML may be imported, and is connected to the profile's server."""
    from slimgate.pipelines.cluster.deployment import load_deployment
    from slimgate.pipelines.cluster.placement import check_fit

    own_the_terminal(getattr(arguments, "verbose", False))
    deployment = load_deployment(arguments.on)
    if recipe:
        check_fit(recipe, deployment)
    with needs_extra("cluster"):
        from slimgate.pipelines.cluster.connection import connect
        from slimgate.pipelines.cluster.kube import explaining
    with explaining():
        with importing():
            connect(deployment)
        yield deployment


def add_bundle_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a run's --out, models:/NAME@ALIAS or models:/NAME/VERSION")
    add_json_option(parser)
    add_workspace_option(parser)


def check_folder(bundle: str) -> Path:
    folder = Path(bundle).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that holds manifest.json.")
    return folder


@contextmanager
def bundle_folder(arguments: argparse.Namespace) -> Iterator[Path]:
    if not arguments.bundle.startswith("models:/"):
        own_the_terminal(verbose=False)
        yield check_folder(arguments.bundle)
        return
    open_tracking(arguments)
    from slimgate.steps.tracking.listing import find_version
    from slimgate.steps.tracking.versions import downloaded

    with downloaded(find_version(arguments.bundle)) as folder:
        yield folder
