"""Compress a model, and record the run in MLflow."""

import argparse
from pathlib import Path

from slimgate.pipelines.cli.options import add_set_option, add_workspace_option, read_set_option
from slimgate.pipelines.cli.status import DONE, MISSED
from slimgate.pipelines.cli.terminal import own_the_terminal
from slimgate.pipelines.startup import importing

_KEY_OF_FLAG = {
    "model": "model.id",
    "data": "data.path",
    "speedup": "target.speedup",
    "latency_ms": "target.latency_ms",
    "max_drop": "target.max_drop",
    "precision": "precision",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="a YAML file, or a built-in name: quickstart")
    parser.add_argument(
        "--model", metavar="ID", help="a timm, Hugging Face or torchvision id, a folder or a checkpoint"
    )
    parser.add_argument("--data", metavar="PATH", help="a folder of images, or text files: tables or plain text")
    latency = parser.add_mutually_exclusive_group()
    latency.add_argument("--speedup", metavar="X", help="how many times faster than the teacher at fp32")
    latency.add_argument("--latency-ms", metavar="MS", help="the median latency of one batch")
    parser.add_argument(
        "--max-drop", metavar="POINTS", help="top-1 that may be lost; alone, it asks for the fastest model inside it"
    )
    parser.add_argument("--precision", choices=["fp32", "fp16", "int8", "auto"], help="default: auto")
    parser.add_argument("--out", metavar="DIR", default="out", help="receives the bundle and report (default: out)")
    add_set_option(parser, "any recipe key: finetune.steps=500")
    add_workspace_option(parser)
    parser.add_argument("--verbose", action="store_true", help="also show the messages of ZenML and MLflow")


def execute(arguments: argparse.Namespace) -> int:
    from slimgate.pipelines.recipes import load_recipe

    flags = {key: value for flag, key in _KEY_OF_FLAG.items() if (value := getattr(arguments, flag)) is not None}
    recipe = load_recipe(arguments.recipe, flags | read_set_option(arguments))
    own_the_terminal(arguments.verbose)

    with importing():
        from slimgate.pipelines.cli.summary import print_summary
        from slimgate.pipelines.runner import run_pipeline
        from slimgate.pipelines.workspace import Workspace

    out = Path(arguments.out).expanduser()
    report = run_pipeline(recipe, Workspace.at(arguments.workspace), out)
    print_summary(report, out, arguments.workspace)
    return DONE if report.target_met else MISSED
