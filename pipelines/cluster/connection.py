"""Point this process at a profile's ZenML and MLflow servers."""

import atexit
import base64
import os
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import requests
from kubernetes import client

from slimgate.core.base.errors import Fault, InputError
from slimgate.pipelines.cluster.deployment import ZENML_KEY, ZENML_SECRET, Deployment
from slimgate.pipelines.cluster.kube import open_api, unless_missing
from slimgate.pipelines.libraries import configure_mlflow, forget_own_zenml, house_zenml, import_zenml

_LOGINS = ((ZENML_KEY,), ("ZENML_STORE_USERNAME", "ZENML_STORE_PASSWORD"))
_SECONDS = 10


def connect(deployment: Deployment) -> None:
    """This must come before ZenML or MLflow is imported."""
    check_zenml(deployment.zenml.outside)
    login = _own_login() or {ZENML_KEY: stored_key(deployment) or ""}
    if not all(login.values()):
        raise InputError(
            f"The namespace {deployment.namespace} has no Secret {ZENML_SECRET}. Set ZENML_STORE_USERNAME and "
            "ZENML_STORE_PASSWORD, or ZENML_STORE_API_KEY, and run `slimgate register`."
        )
    forget_own_zenml()
    os.environ.update(login, ZENML_STORE_URL=deployment.zenml.outside)
    point_mlflow(deployment)
    open_zenml()
    from zenml.client import Client
    from zenml.exceptions import AuthorizationException

    try:
        _ = Client().active_user
    except (AuthorizationException, RuntimeError) as error:
        raise InputError(f"ZenML at {deployment.zenml.outside} refuses the login by {' and '.join(login)}.") from error


def point_mlflow(deployment: Deployment) -> None:
    os.environ.update(MLFLOW_TRACKING_URI=deployment.mlflow.outside, MLFLOW_REGISTRY_URI=deployment.mlflow.outside)
    configure_mlflow()


def open_zenml() -> None:
    """Connects to the server that the environment names. Nothing of it stays on disk."""
    home = tempfile.mkdtemp(prefix="slimgate-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    os.environ["DISABLE_CREDENTIALS_DISK_CACHING"] = "true"
    house_zenml(Path(home))
    import_zenml()


def stored_key(deployment: Deployment) -> str | None:
    core = client.CoreV1Api(open_api(deployment.context))
    secret = unless_missing(core.read_namespaced_secret, ZENML_SECRET, deployment.namespace)
    return base64.b64decode((secret.data or {}).get(ZENML_KEY, "")).decode() if secret else None


def check_zenml(address: str) -> str:
    """ZenML's own client would try for minutes, and only warns of a version that it cannot work with."""
    try:
        theirs = ask(address, "api/v1/info").json()["version"]
    except (KeyError, TypeError, ValueError) as error:
        raise Fault(f"{address} is no ZenML server.") from error
    ours = metadata.version("zenml")
    if theirs.split(".")[:2] != ours.split(".")[:2]:
        raise Fault(f"The ZenML server at {address} has version {theirs}, and slimgate has {ours}.")
    return str(theirs)


def ask(address: str, path: str) -> requests.Response:
    try:
        return requests.get(f"{address.rstrip('/')}/{path}", timeout=_SECONDS)
    except requests.RequestException:
        raise Fault(f"Nothing answers at {address}. If that is a port-forward, start it again.") from None


def _own_login() -> dict[str, str] | None:
    names = next((names for names in _LOGINS if all(map(os.environ.get, names))), None)
    return {name: os.environ[name] for name in names} if names else None
