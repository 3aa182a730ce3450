"""Check this machine or a cluster, and say how to mend what is wrong."""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from slimgate.core.base.errors import needs_extra
from slimgate.pipelines.cli.options import add_json_option, add_workspace_or_profile_option, at_least
from slimgate.pipelines.libraries import configure_mlflow, own_the_terminal
from slimgate.pipelines.status import DONE, FAILED

if TYPE_CHECKING:
    from slimgate.pipelines.doctor.finding import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workspace_or_profile_option(parser)
    meaning = "with --on, how long each trial pod may take (default: %(default)s)"
    parser.add_argument("--wait", metavar="SECONDS", type=at_least(1, float), default=600, help=meaning)
    add_json_option(parser)


def execute(arguments: argparse.Namespace) -> int:
    own_the_terminal(verbose=False)
    findings = []
    for finding in _of_cluster(arguments) if arguments.on else _of_machine(arguments):
        findings.append(finding)
        if not arguments.json:
            print(f"{finding.state:8}{finding.subject}: {finding.detail}", flush=True)
            print(f"{'':8}{finding.remedy}\n" if finding.remedy else "", end="")
    if arguments.json:
        print(json.dumps([dict(finding) for finding in findings], indent=2))
    return FAILED if any(finding.state == "FAILED" for finding in findings) else DONE


def _of_machine(arguments: argparse.Namespace) -> Iterator["Finding"]:
    from slimgate.pipelines.doctor.machine import check_compute, check_folder, check_mlflow
    from slimgate.pipelines.workspace import Workspace

    workspace = Workspace.at(arguments.workspace)
    yield from check_compute(gpu_expected=shutil.which("nvidia-smi") is not None)
    yield check_folder("workspace", workspace.root, "Give another --workspace, or free space with `slimgate gc`.")
    yield check_folder("temporary files", Path(tempfile.gettempdir()), "Free space, or set TMPDIR.")
    if not workspace.holds_mlflow:
        configure_mlflow()
        yield check_mlflow("Check MLFLOW_TRACKING_URI and MLflow's variables for a login, or unset it.")


def _of_cluster(arguments: argparse.Namespace) -> Iterator["Finding"]:
    from slimgate.pipelines.cluster.deployment import load_deployment

    deployment = load_deployment(arguments.on)
    with needs_extra("cluster"):
        from slimgate.pipelines.doctor.cluster import check_cluster
    return check_cluster(deployment, arguments.wait)
