"""All that slimgate replaces inside ZenML, which has no hook or setting for any of it. This is why it is pinned."""

import functools
from importlib import metadata

from zenml.client import Client
from zenml.environment import Environment
from zenml.models import StepRunResponse
from zenml.orchestrators import cache_utils
from zenml.utils import source_utils

from slimgate.core.base.progress import log
from slimgate.steps.integrity import is_intact, retire


@functools.cache
def hasten_zenml() -> None:
    """ZenML scans every distribution each time that it names a class, and starts `pip freeze` twice in a run."""
    source_utils._get_package_for_module = functools.cache(source_utils._get_package_for_module)
    packages = functools.cache(lambda: sorted(f"{x.name}=={x.version}" for x in metadata.distributions()))
    Environment.get_python_packages = staticmethod(packages)  # type: ignore[method-assign]


@functools.cache
def check_cache_hits() -> None:
    """From now on a step is cached only if its outputs are intact. Every output must be of slimgate's materializers."""
    find = cache_utils.get_cached_step_run

    def find_intact(cache_key: str) -> StepRunResponse | None:
        store = Client().active_stack.artifact_store
        while found := find(cache_key):
            if all(is_intact(store, output.uri) for outputs in found.outputs.values() for output in outputs):
                return found
            log.warning("The stored result of %s is missing or damaged, so it is computed again.", found.name)
            retire(found.id)
        return None

    cache_utils.get_cached_step_run = find_intact


def start_step_pods_with(command: list[str], environment: dict[str, str]) -> None:
    """The loop in the orchestrator's pod would give them ZenML's own entry point, and its token in plain text."""
    from zenml.entrypoints import base_entrypoint_configuration
    from zenml.integrations.kubernetes.orchestrators import kubernetes_orchestrator_entrypoint as loop

    base_entrypoint_configuration.DEFAULT_ENTRYPOINT_COMMAND = command
    loop.get_config_environment_vars = lambda *_: (environment, {})
