"""A user's folder, and the servers around it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from sqlite3 import connect

import mlflow
import yaml

from tests.processes import Launcher
from tests.support import ARCHITECTURES, BRIEF, write_images

SLIMGATE = str(Path(sys.executable).with_name("slimgate"))
NEVER_CACHED = {"fingerprint", "check_champion", "publish", "promote"}
FROM_FINETUNE = {"kd_finetune", "export_onnx", "benchmark", "evaluate", "pick_best"}
WIDE_MARGIN = {"probes.margin": 0.3}  # So that no machine's noise misses the target.
LAUNCHER = Launcher()
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Project:
    """Has data, a recipe and a home of its own."""

    def __init__(self, folder, kind):
        self.folder, self.settings = folder, {}
        write_images(folder / "data", count=40)
        (folder / "home").mkdir()
        (folder / ".zen").mkdir()
        (folder / ".zen" / "config.yaml").write_text("active_project_id: null\n")
        name, args = ARCHITECTURES[kind]
        recipe = {
            "model": {"id": name, "args": args},
            "data": {"path": "data"},
            "workload": {"batch_size": 16},
            "target": {"speedup": 1.3},
            "precision": "fp32",
            "form": {"kinds": []},  # Colours need no resolution, so the gates would have nothing to do.
            "tracking": {"model_name": "colours"},
        }
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        self.environment = os.environ | {"HOME": str(folder / "home"), "XDG_CONFIG_HOME": str(folder / "home")}
        self.environment["MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL"] = "1"

    def command(self, program=(SLIMGATE,), action=("run",), **settings):
        settings = BRIEF | WIDE_MARGIN | self.settings | settings
        assignments = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        return [*program, action[0], "recipe.yaml", *action[1:], "--set", *assignments]

    def start(self, command):
        subcommand = tuple(command[1:2] if command[0] == SLIMGATE else command[3:4])
        return LAUNCHER.start(subcommand, command, self.folder, self.environment)

    def call(self, command):
        process = self.start(command)
        self.output = process.communicate()[0]
        return process.returncode

    def run(self, program=(SLIMGATE,), **settings):
        status = self.call(self.command(program, **settings))
        assert status == 0, self.output
        report = json.loads((self.folder / "out" / "report.json").read_text())
        assert report["target_met"]
        return report

    @property
    def uri(self):
        return self.environment.get("MLFLOW_TRACKING_URI", f"sqlite:///{self.folder}/.slimgate/mlflow.db")

    @property
    def mlflow(self):
        return mlflow.MlflowClient(self.uri, self.uri)

    def runs(self):
        """MLflow's, oldest first."""
        return self.mlflow.search_runs(["1"])[::-1]

    def zenml(self, query):
        (database,) = self.folder.glob(".slimgate/zenml/local_stores/*/zenml.db")
        with closing(connect(database, timeout=60)) as connection, connection:
            return connection.execute(query).fetchall()


def ran(report):
    return {name for name, outcome in report["steps"].items() if outcome == "ran"} - NEVER_CACHED


def files_holding(secret, *folders):
    """Searches every byte, the free pages and the journals of databases too."""
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if secret.encode() in path.read_bytes()]


def patched(code):
    """The command line, after some lines of Python."""
    return sys.executable, "-c", f"import sys\n{code}\nfrom slimgate.pipelines.cli.main import main; sys.exit(main())"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def serving(command, port, **options):
    server = subprocess.Popen(command, start_new_session=True, **options)
    try:
        for _ in range(600):
            assert server.poll() is None, "The server stopped."
            with suppress(OSError):
                DIRECT.open(f"http://127.0.0.1:{port}/health").close()
                break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def mlflow_server(folder, port):
    options = [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]
    command = [sys.executable, "-m", "mlflow", "server", *options, "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return serving(command, port, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
