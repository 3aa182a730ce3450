"""Reach the Kubernetes API."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import urllib3
from kubernetes import client, config

from slimgate.core.base.errors import Fault, InputError


def open_api(context: str | None) -> client.ApiClient:
    """As kubectl does: by the kubeconfig or, in a pod that has none, as that pod."""
    settings = client.Configuration()
    try:
        config.load_kube_config(context=context, client_configuration=settings, persist_config=False)
    except config.ConfigException as error:
        if context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise InputError(f"Cannot use the kubeconfig: {error}") from error
        config.load_incluster_config(settings)
    return client.ApiClient(settings)


def unless_missing(read: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return read(*arguments, **options)
    except client.ApiException as error:
        if error.status != 404:
            raise
        return None


def read_log(api: client.ApiClient, pod: client.V1Pod) -> list[str]:
    """Its whole lines so far. Raw, because the client would take a log that looks like JSON for data."""
    found = unless_missing(
        client.CoreV1Api(api).read_namespaced_pod_log, pod.metadata.name, pod.metadata.namespace, _preload_content=False
    )
    return found.data.decode(errors="replace").split("\n")[:-1] if found else []


def why_waiting(pod: client.V1Pod) -> str | None:
    for condition in pod.status.conditions or ():
        if condition.type == "PodScheduled" and condition.status == "False":
            return str(condition.message)
    waiting = (status.state.waiting for status in pod.status.container_statuses or ())
    return next((f"{state.reason}: {state.message}" for state in waiting if state and state.message), None)


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        body = error.body or ""
        message = json.loads(body).get("message") if body.startswith("{") else body or error.reason
        raise Fault(f"Kubernetes says: {message}") from error
    except urllib3.exceptions.MaxRetryError as error:
        raise Fault(f"Nothing answers at {error.pool.host}:{error.pool.port}.") from None
