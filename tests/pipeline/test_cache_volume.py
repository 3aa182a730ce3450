"""Kubeflow's IR has no fsGroup."""

from types import SimpleNamespace

import pytest
import yaml
from kfp.kubernetes.kubernetes_executor_config_pb2 import SecurityContext
from zenml.integrations.kubernetes.pod_settings import KubernetesPodSettings

from slimgate.core import InputError
from slimgate.core.config.settings import validate
from slimgate.pipelines import load_recipe
from slimgate.pipelines.cluster import on_kubeflow
from slimgate.pipelines.cluster.deployment import Deployment
from slimgate.pipelines.cluster.placement import Place, pod_settings
from slimgate.pipelines.doctor import inside
from slimgate.pipelines.doctor.cluster import trial_settings
from slimgate.pipelines.doctor.finding import Finding
from slimgate.steps.compression import fingerprint
from tests.pipeline.test_placement import PROFILE

KUBERNETES = validate(Deployment, PROFILE | {"cache": {"claim": "cache", "path": "/cache"}})
KUBEFLOW = KUBERNETES.model_copy(update={"kubeflow": "http://kubeflow", "kubeflow_account": "runner"})
POD = pod_settings(KUBEFLOW, Place(KUBEFLOW.serving))


def test_a_step_in_the_ir_has_its_secrets_and_the_group_that_fsgroup_gives_the_volume_to(tmp_path, monkeypatch):
    assert not [name for name in SecurityContext.DESCRIPTOR.fields_by_name if "fs" in name], "KFP can now set it."
    monkeypatch.setattr(on_kubeflow.ContainerizedOrchestrator, "get_image", lambda *_: "slimgate:1")
    config = SimpleNamespace(retry=None, environment={}, parameters={"recipe": {"key": "${env:TEAM_KEY}"}})
    step = SimpleNamespace(spec=SimpleNamespace(upstream_steps=[]), config=config)
    snapshot = SimpleNamespace(id=1, step_configurations={"fingerprint": step})
    on_kubeflow.write_ir(snapshot, {"fingerprint": KubernetesPodSettings(**POD)}, {}, tmp_path / "ir.yaml")
    _, platform = yaml.safe_load_all((tmp_path / "ir.yaml").read_text())
    pod = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]["exec-fingerprint"]
    assert {"TEAM_KEY", "SLIMGATE_ALERT_WEBHOOK"} <= {key["envVar"] for key in pod["secretAsEnv"][1]["keyToEnv"]}
    assert pod["securityContext"] == {"runAsGroup": "10001", "runAsNonRoot": True}
    assert POD["additional_pod_spec_args"]["security_context"]["fsGroup"] == 10001


def test_the_doctor_hands_the_volume_over_and_then_tries_it_as_kubeflow_would(monkeypatch, tmp_path, capsys):
    def group(deployment, pool):
        settings = trial_settings(deployment, pool, Place(getattr(deployment, pool)))
        return settings["additional_pod_spec_args"]["security_context"].get("fsGroup")

    assert [group(KUBEFLOW, "other"), group(KUBEFLOW, "serving"), group(KUBERNETES, "serving")] == [10001, None, 10001]
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))  # Not even root can write into that.
    monkeypatch.setenv("SLIMGATE_GPUS", "0")
    monkeypatch.setattr(inside, "check_compute", lambda expected: [])
    inside.report("serving", KUBEFLOW.model_dump_json(exclude_defaults=True), "0")
    finding = Finding.model_validate_json(capsys.readouterr().out.removeprefix(inside.MARK))
    assert (finding.subject, finding.state) == ("cache", "FAILED")


def test_the_first_step_names_a_volume_that_it_cannot_write_to(monkeypatch):
    def denied(dir):
        raise PermissionError(dir)

    for variable in POD["env"]:
        if variable["name"].startswith("SLIMGATE_"):
            monkeypatch.setenv(variable["name"], variable["value"])
    monkeypatch.setattr("tempfile.TemporaryFile", denied)
    with pytest.raises(InputError, match=r"cannot write to the cache volume at /cache.*group 10001"):
        fingerprint.entrypoint(load_recipe("quickstart", {}))
