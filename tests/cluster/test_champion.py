"""The manifests that serve a champion, and the job that follows it, on the real API server."""

import re
import shutil

from kubernetes import client
from mlflow import MlflowClient
from mlflow.models import Model

from slimgate.pipelines.cluster.follower import follow
from tests.cluster.api import OVERLAYS, render

NAMESPACE = "serving"
PAGE = (OVERLAYS.parents[1] / "docs/cluster.md").read_text(encoding="utf-8")
DOCUMENTED = re.search("```yaml\n(components.*?)```", PAGE, re.DOTALL)[1]
OVERLAY = DOCUMENTED.replace("../../components/serving", "namespace\n  - serving") + f"namespace: {NAMESPACE}"


def test_the_deployment_changes_with_the_champion_and_only_then_and_has_a_gpu_if_that_needs_one(
    api, tmp_path, monkeypatch
):
    shutil.copytree(OVERLAYS.parent / "components", tmp_path / "overlay")
    (tmp_path / "overlay/kustomization.yaml").write_text(OVERLAY)
    for manifest in render(tmp_path / "overlay"):
        idle = {"Deployment": {"replicas": 0}, "CronJob": {"suspend": True}}.get(manifest["kind"])
        assert "Warning" not in api.apply(manifest | {"spec": manifest["spec"] | idle} if idle else manifest).headers

    (given,) = [x for x in render(tmp_path / "overlay") if x["kind"] == "ConfigMap"]
    assert str(render(tmp_path / "overlay")).count(given["metadata"]["name"]) == 3  # Both pods read it.
    path = f"api/v1/namespaces/{NAMESPACE}/serviceaccounts/slimgate-follower/token"
    token = api(path, "POST", {"spec": {}}).json()["status"]["token"]
    settings = client.Configuration(api.url, {"authorization": f"Bearer {token}"})
    settings.ssl_ca_cert = str(api.certificate)
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        monkeypatch.setenv(name, f"sqlite:///{tmp_path}/mlflow.db")
    (registry := MlflowClient()).create_registered_model("quickstart")
    for provider in ("CPUExecutionProvider", "CUDAExecutionProvider"):
        (tmp_path / provider).mkdir()
        Model(flavors={"onnx": {"providers": [provider]}}).save(tmp_path / provider / "MLmodel")
        registry.create_model_version("quickstart", str(tmp_path / provider))

    def after_crowning(number):
        registry.set_registered_model_alias("quickstart", "champion", str(number))
        follow(client.ApiClient(settings), "quickstart", NAMESPACE, "slimgate-champion")
        found = api(f"apis/apps/v1/namespaces/{NAMESPACE}/deployments/slimgate-champion").json()
        (container,) = found["spec"]["template"]["spec"]["containers"]
        return found["metadata"]["generation"], container["env"][0]["value"], container["resources"]["limits"]

    states = [after_crowning(number) for number in (1, 1, 2, 1)]
    assert [version for _, version, _ in states] == ["/1", "/1", "/2", "/1"]
    assert [limits.get("nvidia.com/gpu") for *_, limits in states] == [None, None, "1", None]
    assert states[0] == states[1]
    monkeypatch.setenv("SLIMGATE_ALLOW_CPU", "1")
    assert "nvidia.com/gpu" not in after_crowning(2)[2]
