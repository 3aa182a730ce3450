"""A profile's ZenML stack, and the key with which its pods log in."""

import hashlib
import json
import os
from contextlib import suppress
from typing import Any

import requests
from kubernetes import client as kube
from zenml.client import Client
from zenml.enums import StackComponentType
from zenml.exceptions import EntityExistsError
from zenml.stack import StackComponent

from slimgate.core.base.errors import InputError, first_line, needs_extra
from slimgate.pipelines.cluster.connection import stored_key
from slimgate.pipelines.cluster.deployment import ZENML_KEY, ZENML_SECRET, Deployment, require_in_image
from slimgate.pipelines.cluster.kube import open_api, unless_missing
from slimgate.pipelines.cluster.orchestrator import Orchestrator


def activate_stack(deployment: Deployment) -> tuple[str, Orchestrator]:
    """Registers what is missing. Each part is named by its settings, so no edit changes the stack under a schedule."""
    client, flavor = Client(), _flavor(deployment)
    if not client.list_flavors(name=flavor().name).items:
        with suppress(EntityExistsError):
            client.create_flavor(f"{flavor.__module__}.{flavor.__name__}", StackComponentType.ORCHESTRATOR)
    # The store's id is in every cache key, so all profiles with one bucket share their cache.
    store = {"path": f"{deployment.bucket.rstrip('/')}/zenml"}
    parts = {
        StackComponentType.ORCHESTRATOR: (flavor().name, flavor.configuration(deployment)),
        StackComponentType.ARTIFACT_STORE: ("s3", store),
    }
    names = {kind: _component(kind, *part) for kind, part in parts.items()}
    if alerter := deployment.alerter:
        _check_alerter(deployment, alerter)
        names[StackComponentType.ALERTER] = alerter
    name = _name(f"slimgate-{deployment.namespace}", list(names.values()))
    if not client.list_stacks(name=name).items:
        with suppress(EntityExistsError):
            client.create_stack(name, names)
    os.environ["ZENML_ACTIVE_STACK_ID"] = str(client.get_stack(name, allow_name_prefix_match=False).id)
    orchestrator = client.active_stack.orchestrator
    assert isinstance(orchestrator, Orchestrator)
    return name, orchestrator


def provide_key(deployment: Deployment) -> bool:
    """False if the namespace has one that works."""
    key, login = stored_key(deployment), f"{deployment.zenml.outside.rstrip('/')}/api/v1/login"
    if key and requests.post(login, data={"password": key}, timeout=30).ok:
        return False
    client, account = Client(), f"slimgate-{deployment.namespace}"
    with suppress(EntityExistsError):
        client.create_service_account(account, description="The pods of slimgate's runs.")
    key = client.create_api_key(account, f"pods-{os.urandom(4).hex()}").key
    core = kube.CoreV1Api(open_api(deployment.context))
    secret = {"metadata": {"name": ZENML_SECRET}, "stringData": {ZENML_KEY: key}}
    if not unless_missing(core.replace_namespaced_secret, ZENML_SECRET, deployment.namespace, secret):
        core.create_namespaced_secret(deployment.namespace, secret)
    return True


def _check_alerter(deployment: Deployment, name: str) -> None:
    """ZenML builds every part of a stack, so an alerter's library is needed here as it is in the pods."""
    found = Client().list_stack_components(name=name, type=StackComponentType.ALERTER).items
    if not found:
        raise InputError(f"The ZenML server has no alerter {name}. Add it with `zenml alerter register`.")
    if (flavor := found[0].flavor_name) != "slack":
        require_in_image(deployment, flavor, f"The alerter {name}")
    try:
        StackComponent.from_model(found[0])
    except ImportError as error:
        raise InputError(f"The alerter {name} needs its library on this machine too: {first_line(error)}") from error


def _flavor(deployment: Deployment) -> Any:
    if not deployment.kubeflow:
        from slimgate.pipelines.cluster.on_kubernetes import KubernetesFlavor

        return KubernetesFlavor
    with needs_extra("kubeflow"):
        from slimgate.pipelines.cluster.on_kubeflow import KubeflowFlavor
    return KubeflowFlavor


def _component(kind: StackComponentType, flavor: str, configuration: dict[str, Any]) -> str:
    name = _name(f"slimgate-{flavor.removeprefix('slimgate-')}", configuration)
    if not Client().list_stack_components(name=name, type=kind).items:
        with suppress(EntityExistsError):
            Client().create_stack_component(name, flavor, kind, configuration)
    return name


def _name(prefix: str, content: Any) -> str:
    return f"{prefix}-{hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]}"
