"""Open the workspace's runs and models in the MLflow UI."""

import argparse
import os
import socket
import sys
from typing import NoReturn

from slimgate.core.base.errors import InputError
from slimgate.pipelines.cli.options import add_workspace_option
from slimgate.pipelines.saved_view import view_path
from slimgate.steps.faults import tracking_address

_HOST = "127.0.0.1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=5000, help="on loopback (default: 5000)")
    add_workspace_option(parser)


def execute(arguments: argparse.Namespace) -> NoReturn:
    from slimgate.pipelines.workspace import Workspace

    workspace = Workspace.at(arguments.workspace)
    if not workspace.holds_mlflow:
        raise InputError(f"Runs are kept at {tracking_address()}. Open that, or unset MLFLOW_TRACKING_URI.")
    workspace.activate_for_reading()
    try:
        socket.create_server((_HOST, arguments.port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"Port {arguments.port} is not free; choose another with --port.") from error
    # Job workers serve features that slimgate does not use, and take 20 s and 1.6 GB.
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"

    page = view_path("1")  # The workspace's first experiment.
    print(f"The MLflow UI is starting at http://{_HOST}:{arguments.port}/{page} (Ctrl-C stops it)", flush=True)
    options = {
        "--backend-store-uri": workspace.mlflow_uri,
        "--default-artifact-root": workspace.mlflow_artifacts.as_uri(),
        "--host": _HOST,
        "--port": arguments.port,
        "--workers": 1,
        "--uvicorn-opts": "--log-level warning",
    }
    flags = [f"{name}={value}" for name, value in options.items()]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "mlflow", "server", "--no-serve-artifacts", *flags])
