"""The BUNDLE argument: a folder, or a version in the registry."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.pipelines.cli.options import add_json_option, add_workspace_option, open_tracking
from slimgate.pipelines.libraries import own_the_terminal


def add_bundle_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a run's --out, models:/NAME@ALIAS or models:/NAME/VERSION")
    add_json_option(parser)
    add_workspace_option(parser)


@contextmanager
def bundle_folder(arguments: argparse.Namespace) -> Iterator[Path]:
    if not arguments.bundle.startswith("models:/"):
        own_the_terminal(verbose=False)
        folder = Path(arguments.bundle).expanduser()
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give the one that holds model.onnx and manifest.json.")
        yield folder
        return
    open_tracking(arguments)
    from slimgate.steps.tracking.listing import find_version
    from slimgate.steps.tracking.versions import downloaded

    with downloaded(find_version(arguments.bundle)) as folder:
        yield folder
