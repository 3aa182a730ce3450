"""An operator has set up the namespace, and an engineer with only the shipped Role uses it."""

import json
import os
import re
from contextlib import ExitStack
from functools import cached_property

import boto3
import mlflow
import requests
import timm
import yaml
from safetensors.torch import save_file

from tests.cluster.api import CORE, render
from tests.cluster.node import GPU_NODES, IMAGE
from tests.cluster.servers import EVERYWHERE, end, wait_for
from tests.pipeline.project import SLIMGATE
from tests.processes import Launcher
from tests.support import ARCHITECTURES, BRIEF, write_images

SETTINGS = BRIEF | {
    "model.pretrained": True,
    "model.id": "models:/teacher@production",
    "data.path": "s3://slimgate/colours",
    "workload.batch_size": 16,
    "precision": "fp32",
    # It aims far past its target, so that no noise of timing decides whether there is a champion.
    "target.speedup": 1.05,
    "probes.margin": 0.5,
    "promotion.max_drop": 100,
    "form.kinds": [],  # So that there are gates to train.
    "search.steps": 120,
    "search.patience": None,
    "search.checkpoint_every": 10,
    "probes.every": 40,
    "finetune.steps": 300,
    "finetune.checkpoint_every": 10,
    "tracking.model_name": "colours",
}


class Team(ExitStack):
    def set_up(self, folder, servers, api, nodes, kubeflow):
        self.folder, self.servers, self.api, self.nodes, self.kubeflow = folder, servers, api, nodes, kubeflow
        self._launcher = Launcher()
        self.mlflow = mlflow.MlflowClient(servers.mlflow, servers.mlflow)
        keys = {name.lower(): value for name, value in servers.keys.items()}
        self.s3 = boto3.resource("s3", endpoint_url=servers.s3, region_name="us-east-1", **keys).Bucket("slimgate")
        self._fill_namespace()
        write_images(folder / "volume" / "colours" / "train", count=30)
        write_images(folder / "volume" / "colours" / "val", count=5, seed=1)
        for path in (folder / "volume").rglob("*.png"):
            self.s3.upload_file(str(path), path.relative_to(folder / "volume").as_posix())
        self.register_teacher()

        size = {"cpu": 1, "memory": "2Gi"}
        self.profile = {
            "image": IMAGE,
            "bucket": "s3://slimgate",
            "s3_endpoint": servers.s3,
            # Two spellings, which shows the one that pods are given.
            "zenml": {"inside": servers.zenml.replace("127.0.0.1", "localhost"), "outside": servers.zenml},
            "mlflow": servers.mlflow,
            "serving": size | {"gpu": GPU_NODES["serving-node"]},
            "training": size | {"gpu": GPU_NODES["training-node"]},
            "data": {"claim": "slimgate-data", "path": str(folder / "volume")},
        }
        self.write_profile("prod")
        self.write_profile("kubeflow", kubeflow=kubeflow.url, kubeflow_account="slimgate-step")
        self.unregistered = self.call("doctor", "--on", "prod")
        self.registration = self.register()

    def _fill_namespace(self):
        api = self.api
        for manifest in render("own-servers"):
            api.apply(manifest)
        api.create("Secret", "slimgate-credentials", stringData=self.servers.keys)
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "slimgate-submitter"}
        people = [{"kind": "User", "name": "submitter"}]
        api.create("RoleBinding", "engineer", version="rbac.authorization.k8s.io/v1", roleRef=role, subjects=people)
        disk = {
            "capacity": {"storage": "100Gi"},
            "accessModes": ["ReadWriteMany"],
            "hostPath": {"path": str(self.folder / "volume")},
            "claimRef": {"namespace": "slimgate", "name": "slimgate-data"},
        }
        api.create("PersistentVolume", "data", namespace=None, spec=disk)

    def register_teacher(self):
        """Each version has the same weights."""
        folder, (name, args) = self.folder / "teacher", ARCHITECTURES["basic"]
        if not folder.exists():
            folder.mkdir()
            model = timm.create_model(name, num_classes=5, **args)
            save_file(model.state_dict(), folder / "model.safetensors")
            config = {
                "architecture": name,
                "num_classes": 5,
                "model_args": args,
                "pretrained_cfg": model.pretrained_cfg,
            }
            (folder / "config.json").write_text(json.dumps(config))
            self.mlflow.create_registered_model("teacher")
        run = self.mlflow.create_run("0").info
        self.mlflow.log_artifacts(run.run_id, str(folder), "model")
        version = self.mlflow.create_model_version("teacher", f"{run.artifact_uri}/model", run.run_id).version
        self.mlflow.set_registered_model_alias("teacher", "production", version)

    def add_alerter(self, name, flavor, configuration):
        api, login = f"{self.servers.zenml}/api/v1", {"username": "admin", "password": self.servers.zenml_password}
        token = requests.post(f"{api}/login", data=login, timeout=30).json()["access_token"]
        alerter = {"name": name, "type": "alerter", "flavor": flavor, "configuration": configuration}
        headers = {"Authorization": f"Bearer {token}"}
        requests.post(f"{api}/components", json=alerter, headers=headers, timeout=30).raise_for_status()

    def write_profile(self, name, **changes):
        (self.folder / f"{name}.yaml").write_text(yaml.safe_dump(self.profile | changes))
        return name

    def register(self):
        login = {"ZENML_STORE_USERNAME": "admin", "ZENML_STORE_PASSWORD": self.servers.zenml_password}
        return self.call("register", "--on", "prod", user="admin", **login)

    def start(self, *arguments, user="submitter", **variables):
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "KUBECONFIG": self.servers.kubeconfig(user),
        }
        command, environment = [SLIMGATE, *arguments], environment | EVERYWHERE | variables
        process = self._launcher.start(arguments[0], command, self.folder, environment)
        self.callback(end, process)
        return process

    def call(self, *arguments, **options):
        return finish(self.start(*arguments, **options))

    def run(self, profile="prod", **changes):
        status, output = self.call("run", "--on", profile, *settings(**changes))
        assert status == 0, output
        return self.report()

    def report(self):
        return json.loads((self.folder / "out" / "report.json").read_text())

    def runs(self):
        """MLflow's, newest first."""
        return self.mlflow.search_runs([self.mlflow.get_experiment_by_name("slimgate").experiment_id])

    def checkpoints(self):
        return {found.key for found in self.s3.objects.filter(Prefix="zenml/checkpoints/") if found.size}

    @cached_property
    def first_run(self):
        """The pod of the search is killed, and that of the fine-tune is evicted, each after a checkpoint."""
        before = len(self.nodes.pods)
        process = self.start("run", "--on", "prod", *settings())

        def training(step, checkpoints):
            def ready():
                assert process.poll() is None, process.stdout.read()
                pods = by_step(self.nodes.pods[before:]).get(step)
                return pods and len(self.checkpoints()) == checkpoints and pods

            return wait_for(step, ready, 600)[0]["metadata"]["name"]

        self.nodes.processes[training("lagrangian_train", 1)].kill()
        name = training("kd_finetune", 2)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.api(f"{CORE}/pods/{name}/eviction", "POST", eviction)
        status, output = finish(process)
        assert status == 0, output
        return self.report(), self.nodes.pods[before:], output


def settings(**changes):
    return "--set", *(f"{key}={json.dumps(value)}" for key, value in (SETTINGS | changes).items())


def finish(process):
    output = process.communicate(timeout=600)[0]
    return process.returncode, output


def by_step(pods):
    """The orchestrator's pod is under None."""
    steps = {}
    for pod in pods:
        steps.setdefault(pod["metadata"]["labels"].get("step_name"), []).append(pod)
    return steps


def resumed_at(output, stage):
    return int(re.search(rf"Resuming {stage} at step (\d+)", output)[1])
