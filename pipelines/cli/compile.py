"""Write a recipe's pipeline as a file for Kubeflow Pipelines (KFP v2 IR)."""

import argparse
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.pipelines.cli.options import add_profile_option, add_recipe_options, on_cluster, read_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_options(parser)
    add_profile_option(parser)
    parser.add_argument("--out", metavar="FILE", default="pipeline.yaml", help="default: %(default)s")


def execute(arguments: argparse.Namespace) -> None:
    from slimgate.core.reports.output import check_writable
    from slimgate.pipelines.cluster.deployment import load_deployment

    recipe, out = read_recipe(arguments), Path(arguments.out).expanduser()
    if not load_deployment(arguments.on).kubeflow:
        raise InputError(f"The profile {arguments.on} is not for Kubeflow: it has no `kubeflow` address.")
    check_writable(out.parent)
    if out.exists() and not (out.is_file() and out.read_bytes().startswith(b"# PIPELINE DEFINITION")):
        raise InputError(f"{out} is no compiled pipeline and would be overwritten. Choose another --out.")
    with on_cluster(arguments, recipe) as deployment:
        from slimgate.pipelines.cluster.runner import compile_for

        content = compile_for(deployment, recipe)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(content)
    print(f"Wrote {out}. It runs in the namespace {deployment.namespace}, against the profile's servers.")
