"""Each of these fails when ZenML no longer goes through the place that slimgate patches or overrides."""

import inspect
import subprocess
from importlib import metadata
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from rich.table import Table
from zenml import environment
from zenml.entrypoints import StepEntrypointConfiguration, base_entrypoint_configuration
from zenml.integrations.kubernetes.orchestrators import KubernetesOrchestrator
from zenml.integrations.kubernetes.orchestrators import kubernetes_orchestrator_entrypoint as loop
from zenml.orchestrators import cache_utils, step_run_utils
from zenml.utils import source_utils

from slimgate.pipelines import zenml_patches
from slimgate.pipelines.cluster.on_kubernetes import OnKubernetes

PATCHED = [
    (source_utils, "_get_package_for_module"),
    (environment.Environment, "get_python_packages"),
    (cache_utils, "get_cached_step_run"),
    (base_entrypoint_configuration, "DEFAULT_ENTRYPOINT_COMMAND"),
    (loop, "get_config_environment_vars"),
]


@pytest.fixture(autouse=True)
def undone_afterwards(monkeypatch):
    for owner, name in PATCHED:
        monkeypatch.setattr(owner, name, inspect.getattr_static(owner, name))


def test_naming_a_class_again_scans_no_distributions(monkeypatch, tmp_path):
    monkeypatch.setattr(source_utils, "get_source_root", lambda: str(tmp_path))
    monkeypatch.setattr(metadata, "packages_distributions", scan := Mock(return_value={"rich": ["rich"]}))
    zenml_patches.hasten_zenml.__wrapped__()
    assert [source_utils.resolve(Table).package_name for _ in range(3)] == ["rich"] * 3
    assert scan.call_count == 1


def test_a_run_records_its_packages_without_starting_pip(monkeypatch):
    monkeypatch.setattr(subprocess, "check_output", start := Mock(wraps=subprocess.check_output))
    zenml_patches.hasten_zenml.__wrapped__()
    recorded = environment.get_run_environment_dict()["python_packages"].split()
    assert f"zenml=={metadata.version('zenml')}" in recorded
    assert "freeze" not in str(start.call_args_list)


def test_the_cache_passes_over_a_damaged_result_to_an_intact_one(monkeypatch):
    lookup = inspect.getsource(step_run_utils.StepRunRequestFactory.populate_request)
    assert "cache_utils.get_cached_step_run(" in lookup
    assert list(inspect.signature(cache_utils.get_cached_step_run).parameters) == ["cache_key"]

    runs = {x: SimpleNamespace(id=x, name=x, outputs={"model": [SimpleNamespace(uri=x)]}) for x in ("bad", "good")}
    monkeypatch.setattr(cache_utils, "get_cached_step_run", lambda _: next(iter(runs.values()), None))
    replaced = {"Client": Mock(), "is_intact": lambda _, uri: uri == "good", "retire": runs.pop}
    for name, stand_in in replaced.items():
        monkeypatch.setattr(zenml_patches, name, stand_in)
    zenml_patches.check_cache_hits.__wrapped__()
    assert cache_utils.get_cached_step_run(cache_key="key").id == "good"
    assert list(runs) == ["good"]


def test_the_loop_gives_step_pods_our_command_and_environment():
    zenml_patches.start_step_pods_with(["ours"], {"NAME": "value"})
    assert StepEntrypointConfiguration.get_entrypoint_command() == ["ours"]
    assert loop.get_config_environment_vars() == ({"NAME": "value"}, {})
    source = inspect.getsource(loop.main)
    assert "step_command = StepEntrypointConfiguration.get_entrypoint_command()" in source
    assert "shared_env, secrets = get_config_environment_vars()" in source


def test_the_private_names_that_our_orchestrator_overrides_are_still_used():
    ours, theirs = (inspect.signature(x._submit_orchestrator_job) for x in (OnKubernetes, KubernetesOrchestrator))
    assert list(ours.parameters) == list(theirs.parameters)
    assert "self._submit_orchestrator_job(" in inspect.getsource(KubernetesOrchestrator.submit_pipeline)
    assert "self._k8s_client = " in inspect.getsource(KubernetesOrchestrator.get_kube_client)
