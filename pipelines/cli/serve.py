"""Serve a stored model over HTTP, with OpenAI's routes and Prometheus metrics. It follows an alias."""

import argparse
import socket
import threading

from slimgate.core.base.errors import InputError
from slimgate.pipelines.cli.options import add_workspace_option, at_least, check_folder, open_tracking
from slimgate.pipelines.libraries import own_the_terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a run's --out, models:/NAME@ALIAS or models:/NAME/VERSION")
    parser.add_argument("--host", default="127.0.0.1", help="the server has no login (default: %(default)s)")
    parser.add_argument("--port", type=int, default=5001, help="default: %(default)s")
    meaning = "between two looks at the alias (default: %(default)s)"
    parser.add_argument("--poll", metavar="SECONDS", type=at_least(1, float), default=10, help=meaning)
    add_workspace_option(parser)


def execute(arguments: argparse.Namespace) -> None:
    if arguments.bundle.startswith("models:/"):
        open_tracking(arguments)
        reference = arguments.bundle
    else:
        own_the_terminal(verbose=False)
        reference = str(check_folder(arguments.bundle))
    try:
        family = socket.AF_INET6 if ":" in arguments.host else socket.AF_INET
        listener = socket.create_server((arguments.host, arguments.port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {arguments.host}, port {arguments.port}: {error}") from error

    import uvicorn

    from slimgate.pipelines.server.app import make_app
    from slimgate.pipelines.server.deployed import Deployed

    with listener:
        deployed, ended = Deployed(reference), threading.Event()
        if deployed.follows_alias:
            threading.Thread(target=deployed.follow, args=(arguments.poll, ended), daemon=True).start()
        print(f"Listening on {arguments.host}, port {listener.getsockname()[1]} (Ctrl-C stops it)", flush=True)
        try:
            # On SIGTERM, uvicorn takes no new request and finishes those under way.
            uvicorn.Server(uvicorn.Config(make_app(deployed), log_level="warning")).run([listener])
        finally:
            ended.set()
