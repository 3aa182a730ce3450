"""Write a run's model as it was after one of its stages, as a bundle."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.pipelines.cli.options import add_workspace_or_profile_option, on_cluster, open_tracking
from slimgate.pipelines.libraries import importing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="its id or the start of that, its name, or models:/NAME@ALIAS")
    parser.add_argument("stage", metavar="STAGE", help="teacher, cut, sparsity, masked, fine-tune, qat or export")
    parser.add_argument("--out", metavar="DIR", required=True, help="receives the bundle")
    parser.add_argument("--architecture", metavar="PATH", help="allows the import of your own module, such as nets:Net")
    add_workspace_or_profile_option(parser)


def execute(arguments: argparse.Namespace) -> None:
    with importing():
        from slimgate.core.reports.output import check_output, write_output
        from slimgate.pipelines.workspace import Workspace

    check_output(out := Path(arguments.out).expanduser())
    with ExitStack() as connection:
        if arguments.on:
            connection.enter_context(on_cluster(arguments))
        else:
            open_tracking(arguments)
            if not (workspace := Workspace.at(arguments.workspace)).exists:
                raise InputError(f"{workspace.root} is no workspace. Give the --workspace of that run, or --on.")
            with importing():
                workspace.open_zenml()
        with importing():
            from slimgate.steps.stage_models import stage_model

        bundle = stage_model(arguments.run, arguments.stage, arguments.architecture)
        write_output(out, bundle, None)
    assert bundle.file is not None
    print(f"Wrote {out / bundle.file.path.name}, with the rest of the bundle.")
