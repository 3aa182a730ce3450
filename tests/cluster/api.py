"""The Kubernetes API as plain JSON."""

import functools
import subprocess
from pathlib import Path

import requests
import yaml

from tests.cluster.servers import TOOLS

OVERLAYS = Path(__file__).parents[2] / "k8s" / "overlays"
CORE, BATCH = "api/v1/namespaces/slimgate", "apis/batch/v1/namespaces/slimgate"


def render(overlay):
    text = subprocess.run([TOOLS / "kustomize", "build", OVERLAYS / overlay], capture_output=True, check=True).stdout
    return list(yaml.safe_load_all(text))


class Api:
    def __init__(self, servers):
        self.url, self.certificate = servers.api, servers.certificate
        self._login = {"Authorization": f"Bearer {servers.tokens['admin']}"}
        self._session = requests.Session()
        self._plurals = functools.cache(lambda root: self(root).json()["resources"])

    def __call__(self, path, method="GET", body=None, kind="application/json", allow=(), **query):
        headers = self._login | {"Content-Type": kind}
        response = self._session.request(
            method, f"{self.url}/{path}", json=body, params=query, headers=headers, verify=self.certificate, timeout=30
        )
        assert response.ok or response.status_code in allow, response.text
        return response

    def items(self, path, **query):
        return self(path, **query).json()["items"]

    def apply(self, manifest, **options):
        version, about = manifest["apiVersion"], manifest["metadata"]
        root = f"apis/{version}" if "/" in version else f"api/{version}"
        plural = next(found["name"] for found in self._plurals(root) if found["kind"] == manifest["kind"])
        scope = f"/namespaces/{about['namespace']}" if "namespace" in about else ""
        path, strictly = (
            f"{root}{scope}/{plural}/{about['name']}",
            {"fieldManager": "test", "fieldValidation": "Strict"},
        )
        return self(path, "PATCH", manifest, "application/apply-patch+yaml", **strictly, **options)

    def create(self, kind, name, namespace="slimgate", version="v1", **fields):
        about = {"name": name} | ({"namespace": namespace} if namespace else {})
        self.apply({"apiVersion": version, "kind": kind, "metadata": about, **fields})
