"""A real control plane, S3, ZenML and MLflow, all on loopback."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import requests

from tests.pipeline.project import free_port

TOOLS = Path(sys.prefix) / "cluster" / "bin"
CONTROLLERS = (
    "job,cronjob,serviceaccount,garbagecollector,ttl-after-finished,namespace,root-ca-cert-publisher,"
    "persistentvolume-binder"
)
OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
_PATHS = (Path(__file__).parents[2], os.environ.get("PYTHONPATH"))
# Pods and commands get an environment of their own, and must still find the code under test.
EVERYWHERE = OFFLINE | {"PYTHONPATH": os.pathsep.join(str(path) for path in _PATHS if path)}


def wait_for(what, condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Still waiting for {what}."
        time.sleep(0.2)
    return result


class Servers(ExitStack):
    def start(self, folder):
        self.folder, self._processes = folder, {}
        self.tokens = {user: secrets.token_hex() for user in ("admin", "submitter", "stranger")}
        self.keys = {"AWS_ACCESS_KEY_ID": "slimgate", "AWS_SECRET_ACCESS_KEY": secrets.token_hex()}
        self.zenml_password = secrets.token_hex()
        self.zenml, self.s3 = self._zenml(), self._s3()
        self.mlflow, self.api = self._mlflow(), self._control_plane()
        for name, url in {"zenml": self.zenml, "mlflow": self.mlflow, "s3": self.s3}.items():
            self._await(name, url + ("/healthz" if name == "s3" else "/health"))

    @property
    def certificate(self):
        return str(self.folder / "certificates" / "apiserver.crt")

    def kubeconfig(self, user):
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {"server": self.api, "certificate-authority": self.certificate}}],
            "users": [{"name": user, "user": {"token": self.tokens[user]}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        (self.folder / f"{user}.kubeconfig").write_text(json.dumps(config))
        return str(self.folder / f"{user}.kubeconfig")

    def _control_plane(self):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        urls = {"listen-client": clients, "advertise-client": clients, "listen-peer": peers}
        urls["initial-advertise-peer"] = peers
        flags = [f"--{name}-urls={url}" for name, url in urls.items()]
        self._run("etcd", TOOLS / "etcd", "--data-dir=etcd", f"--initial-cluster=default={peers}", *flags)

        groups = {"admin": "system:masters"}
        lines = (f"{token},{user},{user},{groups.get(user, 'people')}\n" for user, token in self.tokens.items())
        (self.folder / "tokens.csv").write_text("".join(lines))
        subprocess.run(["openssl", "genrsa", "-out", self.folder / "accounts.key", "2048"], check=True)
        port = free_port()
        self.api = f"https://127.0.0.1:{port}"
        self._run(
            *("api", TOOLS / "kube-apiserver", f"--etcd-servers={clients}", f"--secure-port={port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--cert-dir=certificates", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
            *(f"--service-account-issuer={self.api}", "--service-cluster-ip-range=10.0.0.0/24"),
            "--kubelet-preferred-address-types=InternalIP",
        )
        self._await("api", f"{self.api}/readyz", verify=self.certificate)
        alone = (f"--kubeconfig={self.kubeconfig('admin')}", "--secure-port=0", "--leader-elect=false")
        self._run("scheduler", TOOLS / "kube-scheduler", *alone)
        self._run("controllers", TOOLS / "kube-controller-manager", *alone, f"--controllers={CONTROLLERS}")
        return self.api

    def _s3(self):
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = {name: free_port() for name in names}
        (self.folder / "s3").mkdir()
        self._run(
            *("s3", TOOLS / "weed", "server", "-dir=s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32", "-s3.port.iceberg=0"),
            "-volume.minFreeSpace=0",
            *(f"-{name}={port}" for name, port in ports.items()),
            **self.keys,
        )
        return f"http://127.0.0.1:{ports['s3.port']}"

    def _zenml(self):
        port = free_port()
        self._run(
            *("zenml", sys.executable, "-m", "uvicorn", "zenml.zen_server.zen_server_api:app"),
            *("--host=127.0.0.1", f"--port={port}", "--log-level=warning"),
            ZENML_SERVER="true",
            ZENML_SERVER_AUTO_ACTIVATE="true",
            ZENML_ANALYTICS_OPT_IN="false",
            ZENML_CONFIG_PATH=str(self.folder / "zenml"),
            ZENML_DEFAULT_USER_NAME="admin",
            ZENML_DEFAULT_USER_PASSWORD=self.zenml_password,
        )
        return f"http://127.0.0.1:{port}"

    def _mlflow(self):
        port = free_port()
        self._run(
            *("mlflow", sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"),
            *("--backend-store-uri=sqlite:///mlflow.db", "--artifacts-destination=s3://slimgate/mlflow"),
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
            MLFLOW_DISABLE_TELEMETRY="true",
            AWS_ENDPOINT_URL=self.s3,
            **self.keys,
        )
        return f"http://127.0.0.1:{port}"

    def _run(self, name, *command, **variables):
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder)} | OFFLINE | variables
        with (self.folder / f"{name}.log").open("w") as log:
            process = self._processes[name] = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        self.callback(end, process)

    def _await(self, name, url, **options):
        def answers():
            assert self._processes[name].poll() is None, (self.folder / f"{name}.log").read_text()[-3000:]
            with suppress(OSError):
                return requests.get(url, timeout=5, **options).ok

        wait_for(name, answers)


def end(process):
    """With its children."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()  # A fork may not have made its group yet.
    process.wait()
