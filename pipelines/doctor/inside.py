"""Checks from within a pod like those of the steps."""

import itertools
import os
import uuid
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import s3fs

from slimgate.core.base.errors import Fault
from slimgate.pipelines.cluster.connection import check_zenml, open_zenml
from slimgate.pipelines.cluster.deployment import CREDENTIALS_SECRET, Deployment
from slimgate.pipelines.cluster.kube import open_api
from slimgate.pipelines.cluster.placement import GPUS_VARIABLE
from slimgate.pipelines.doctor.finding import Finding, attempt
from slimgate.pipelines.doctor.machine import check_compute, check_folder, check_mlflow, check_mlflow_artifacts
from slimgate.pipelines.doctor.rights import OF_ORCHESTRATOR, check_rights
from slimgate.steps.cache_volume import IMAGE_GROUP

MARK = "finding: "


def report(pool: str, profile: str, version: str) -> int:
    deployment = Deployment.model_validate_json(profile)
    findings = _shared(deployment, version) if pool == "other" else check_compute(os.environ[GPUS_VARIABLE] != "0")
    remedy = f"Let the group {IMAGE_GROUP} write there, or free space."
    cache = check_folder("cache", Path(os.environ["XDG_CACHE_HOME"]), remedy)
    for finding in itertools.chain(findings, [cache]):
        print(MARK + finding.model_dump_json(), flush=True)
    return 0


def _shared(deployment: Deployment, version: str) -> Iterator[Finding]:
    yield attempt("image", lambda: _same_version(version), "Build the image from the slimgate that you run.")
    yield attempt("ZenML", lambda: _zenml(deployment), "Check zenml.inside, and run `slimgate register` for a new key.")
    yield (mlflow := check_mlflow(f"Check mlflow.inside, and the login in {CREDENTIALS_SECRET}."))
    if mlflow.state == "ok":
        yield check_mlflow_artifacts("Check the MLflow server's own bucket, and its keys or its cloud role.")
    bucket = f"Create the bucket, and check s3_endpoint and the AWS keys in {CREDENTIALS_SECRET}."
    yield attempt("bucket", lambda: _bucket(deployment.bucket), bucket)
    if data := deployment.data:
        readable = "Let the image's user read it."
        yield attempt("data", lambda: f"{data.path}, {len(list(Path(data.path).iterdir()))} entries", readable)
    if not deployment.kubeflow:
        rights = OF_ORCHESTRATOR
        yield attempt("rights", lambda: check_rights(open_api(None), deployment.namespace, rights), "Apply k8s/base.")


def _same_version(theirs: str) -> str:
    if (ours := metadata.version("slimgate")) != theirs:
        raise Fault(f"It has slimgate {ours}, and you have {theirs}.")
    return f"slimgate {ours}"


def _zenml(deployment: Deployment) -> str:
    check_zenml(deployment.zenml.inside)
    open_zenml()
    from zenml.client import Client

    return f"{deployment.zenml.inside}, as {Client().active_user.name}"


def _bucket(bucket: str) -> str:
    store, uri = s3fs.S3FileSystem(), f"{bucket.rstrip('/')}/zenml/doctor-{uuid.uuid4().hex}"
    store.pipe(uri, b"trial")
    store.cat(uri)
    store.rm_file(uri)
    return f"{bucket}, written and read"
