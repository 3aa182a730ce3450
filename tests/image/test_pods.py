"""The cluster's pods in the real images, each with only its own variables and mounts."""

import re
import shutil

import pytest

from tests.cluster.api import BATCH, CORE, OVERLAYS, render
from tests.cluster.kubeflow import Kubeflow
from tests.cluster.node import IMAGE, Nodes
from tests.cluster.servers import OFFLINE, wait_for
from tests.cluster.team import Team, by_step
from tests.image.containers import Containers, open_folder
from tests.image.test_images import a_photo, ask
from tests.pipeline.project import free_port, ran

SHORT = {"search.steps": 10, "probes.every": 5, "finetune.steps": 20}


class NodesWithContainers(Nodes):
    def __init__(self, images):
        super().__init__()
        self.images, self._containers = images, self.enter_context(Containers())
        self.serving_port = free_port()

    def _launch(self, pod, container, home, log):
        variables = OFFLINE | self._variables(pod, container)
        command = container["command"] + container.get("args", [])
        command = [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in command]
        # A pod has a network of its own, and this container shares the machine's.
        own = {"--host=0.0.0.0": "--host=127.0.0.1", "--port=5001": f"--port={self.serving_port}"}
        volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", ())}
        mounts = {x["mountPath"]: self._source(volumes[x["name"]], home) for x in container.get("volumeMounts", ())}
        # /var/run is a link, which buildah does not follow within the container.
        mounts = {path.replace("/var/run/", "/run/"): source for path, source in mounts.items()}
        return self._containers.start(
            self.images[container["image"]],
            [own.get(word, word) for word in command],
            variables=variables,
            mounts=mounts,
            options=[f"--hostname={pod['metadata']['name']}"],
            log=log,
        )

    def _source(self, volume, home):
        if "emptyDir" in volume:
            return open_folder(home / volume["name"])
        if "projected" in volume:
            return f"{home}:ro"  # It holds the token and the certificate.
        claim = self._api(f"{CORE}/persistentvolumeclaims/{volume['persistentVolumeClaim']['claimName']}").json()
        return (
            self._api(f"api/v1/persistentvolumes/{claim['spec']['volumeName']}").json()["spec"]["hostPath"]["path"]
            + ":ro"
        )


@pytest.fixture(scope="module")
def team(servers, api, pipeline_image, serving_image, tmp_path_factory):
    images = {IMAGE: pipeline_image, "slimgate": pipeline_image, "slimgate-serving": serving_image}
    with NodesWithContainers(images) as nodes, Kubeflow() as kubeflow, Team() as team:
        nodes.start(api, tmp_path_factory.mktemp("pods"))
        kubeflow.start(api)
        team.set_up(tmp_path_factory.mktemp("team"), servers, api, nodes, kubeflow)
        # A pod in a real container would notice that its GPU is one only in name.
        team.profile |= {"serving": {"cpu": 1, "memory": "2Gi"}, "training": None}
        team.write_profile("prod")
        team.write_profile("kubeflow", kubeflow=kubeflow.url, kubeflow_account="slimgate-step")
        yield team


@pytest.fixture(scope="module")
def first_report(team):
    return team.run(**SHORT)


def test_the_doctors_pods_find_nothing_amiss(team):
    status, output = team.call("doctor", "--on", "prod")
    assert (status, "other pod: bucket" in output) == (0, True), output


def test_the_pipeline_makes_a_champion(team, first_report):
    assert first_report["promotion"]["decision"] == "promoted"
    assert first_report["student"]["parameters"] < first_report["teacher"]["parameters"]
    assert {None, "lagrangian_train", "kd_finetune", "promote"} <= by_step(team.nodes.pods).keys()


def test_the_deployment_serves_the_version_that_its_follower_names(team, first_report, tmp_path):
    shutil.copytree(OVERLAYS.parent / "components/serving", tmp_path / "overlay/serving")
    (tmp_path / "overlay/kustomization.yaml").write_text(
        "namespace: slimgate\ncomponents: [serving]\nconfigMapGenerator:\n  - name: slimgate-serving\n"
        f"    literals: [MODEL=colours, 'MLFLOW_TRACKING_URI={team.servers.mlflow}', MLFLOW_DISABLE_TELEMETRY=true]"
    )
    for manifest in render(tmp_path / "overlay"):
        team.api.apply(
            manifest | {"spec": manifest["spec"] | {"suspend": True}} if manifest["kind"] == "CronJob" else manifest
        )

    tick = team.api(f"{BATCH}/cronjobs/slimgate-follower").json()["spec"]["jobTemplate"]["spec"]
    team.api.create("Job", "tick", version="batch/v1", spec=tick)
    ended = wait_for("the follower", lambda: team.api(f"{BATCH}/jobs/tick").json()["status"].get("conditions"))
    assert ended[0]["type"] in ("SuccessCriteriaMet", "Complete"), team.nodes.log(
        team.nodes.pods[-1]["metadata"]["name"]
    )

    template = team.api("apis/apps/v1/namespaces/slimgate/deployments/slimgate-champion").json()["spec"]["template"]
    assert template["spec"]["containers"][0]["env"][0]["value"] == "/1"
    team.api.create("Pod", "champion", spec=template["spec"])
    server = wait_for("its pod", lambda: team.nodes.processes.get("champion"))
    (answer,) = ask(server, team.nodes.serving_port, a_photo())
    assert answer["probabilities"].keys() == {"blue", "green", "red"}


def test_the_compiled_pipeline_of_kubeflow_trains_from_the_volume(team, first_report):
    report = team.run("kubeflow", **SHORT | {"finetune.steps": 30, "data.path": str(team.folder / "volume/colours")})
    assert "kd_finetune" in ran(report) and "lagrangian_train" not in ran(report)
    assert report["registered_model"] == "models:/colours/2"
