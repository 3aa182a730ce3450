"""Checks of a profile: first from here, and then from a pod on each kind of node."""

import time
import uuid
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

from kubernetes import client

from slimgate.core.base.errors import Fault
from slimgate.core.base.progress import log
from slimgate.pipelines.cluster.connection import ask, check_zenml, connect, point_mlflow, stored_key
from slimgate.pipelines.cluster.deployment import ORCHESTRATOR_ACCOUNT, STEP_ACCOUNT, ZENML_SECRET, Deployment
from slimgate.pipelines.cluster.kube import explaining, open_api, read_log, why_waiting
from slimgate.pipelines.cluster.placement import GPUS_VARIABLE, POD_COMMAND, Place, pod_settings
from slimgate.pipelines.doctor.finding import Finding, attempt
from slimgate.pipelines.doctor.inside import MARK
from slimgate.pipelines.doctor.machine import check_mlflow
from slimgate.pipelines.doctor.rights import OF_SUBMITTER, check_rights
from slimgate.steps.cache_volume import IMAGE_GROUP

_APPLY = "Apply one of k8s/overlays, and check the profile's namespace and context."
_FORWARD = "Check the profile's `outside` address, and its `kubectl port-forward`."


def check_cluster(deployment: Deployment, seconds: float) -> Iterator[Finding]:
    findings = []
    for finding in _from_here(deployment):
        findings.append(finding)
        yield finding
    if all(finding.state == "ok" for finding in findings):
        yield from _from_pods(deployment, seconds)


def _from_here(deployment: Deployment) -> Iterator[Finding]:
    def on_api(probe: Callable[[client.ApiClient], str]) -> Callable[[], str]:
        return explaining()(lambda: probe(open_api(deployment.context)))

    def version(api: client.ApiClient) -> str:
        return f"{client.VersionApi(api).get_code().git_version} at {api.configuration.host}"

    def objects(api: client.ApiClient) -> str:
        core = client.CoreV1Api(api)
        claims = [volume.claim for volume in (deployment.data, deployment.cache) if volume]
        accounts = (
            [deployment.kubeflow_account] if deployment.kubeflow_account else [ORCHESTRATOR_ACCOUNT, STEP_ACCOUNT]
        )
        for account in accounts:
            core.read_namespaced_service_account(account, deployment.namespace)
        for claim in claims:
            core.read_namespaced_persistent_volume_claim(claim, deployment.namespace)
        return ", ".join([*accounts, *claims])

    def key(_: client.ApiClient) -> str:
        if not stored_key(deployment):
            raise Fault(f"The Secret {ZENML_SECRET} is missing.")
        return ZENML_SECRET

    def zenml(_: client.ApiClient) -> str:
        connect(deployment)
        return f"{check_zenml(deployment.zenml.outside)} at {deployment.zenml.outside}"

    def kubeflow() -> str:
        ask(str(deployment.kubeflow), "apis/v2beta1/healthz").raise_for_status()
        return str(deployment.kubeflow)

    yield (api := attempt("Kubernetes", on_api(version), "Make `kubectl get pods` work, in the profile's context."))
    if api.state == "ok":
        rights = on_api(lambda api: check_rights(api, deployment.namespace, OF_SUBMITTER))
        yield attempt("your rights", rights, "Have the Role slimgate-submitter bound to you.")
        yield attempt("accounts and volumes", on_api(objects), _APPLY)
        yield attempt("the pods' key", on_api(key), "Run `slimgate register`.")
        yield attempt("ZenML", on_api(zenml), _FORWARD)
    point_mlflow(deployment)
    yield check_mlflow(_FORWARD)
    if deployment.kubeflow:
        yield attempt("Kubeflow", kubeflow, "Check the profile's `kubeflow`, and its `kubectl port-forward`.")


def _from_pods(deployment: Deployment, seconds: float) -> Iterator[Finding]:
    pools = {"serving": deployment.serving, "training": deployment.training}
    places = {"other": Place(deployment.other)}
    places |= {name: Place(pool, 1 if pool.gpu else 0) for name, pool in pools.items() if pool}
    for name, place in places.items():
        log.info("Starting a pod on the %s nodes.", name)
        try:
            lines = _run_pod(deployment, name, place, seconds)
        except Fault as error:
            remedy = "Check the image, and the pool's labels, taints and size. If nodes start on demand, raise --wait."
            yield Finding(subject=f"{name} pod", state="FAILED", detail=str(error), remedy=remedy)
            continue
        for finding in (Finding.model_validate_json(x.removeprefix(MARK)) for x in lines if x.startswith(MARK)):
            yield finding.model_copy(update={"subject": f"{name} pod: {finding.subject}"})


def trial_settings(deployment: Deployment, pool: str, place: Place) -> dict[str, Any]:
    """Kubeflow's pods have no fsGroup. The first pod's hands the cache volume over, and the others try it without."""
    settings = pod_settings(deployment, place)
    if deployment.kubeflow and pool != "other":
        settings["additional_pod_spec_args"]["security_context"] = {"runAsGroup": IMAGE_GROUP}
    return settings


@explaining()
def _run_pod(deployment: Deployment, pool: str, place: Place, seconds: float) -> list[str]:
    # ZenML may be imported only after `connect`.
    from zenml.integrations.kubernetes import manifest_utils as manifests
    from zenml.integrations.kubernetes.pod_settings import KubernetesPodSettings

    pod = manifests.build_pod_manifest(
        pod_name=None,
        image_name=deployment.image,
        command=[*POD_COMMAND, "doctor"],
        args=[pool, deployment.model_dump_json(exclude_defaults=True), metadata.version("slimgate")],
        privileged=False,
        pod_settings=KubernetesPodSettings(**trial_settings(deployment, pool, place)),
        service_account_name=deployment.kubeflow_account or (ORCHESTRATOR_ACCOUNT if pool == "other" else STEP_ACCOUNT),
        env={GPUS_VARIABLE: str(place.gpus)},
    )
    api, namespace, name = open_api(deployment.context), deployment.namespace, f"doctor-{pool}-{uuid.uuid4().hex[:6]}"
    job = manifests.build_job_manifest(name, manifests.pod_template_manifest_from_pod(pod), 0, 600)
    client.BatchV1Api(api).create_namespaced_job(namespace, job)
    try:
        deadline, why = time.monotonic() + seconds, "Its Job started no pod."
        while time.monotonic() < deadline:
            for found in client.CoreV1Api(api).list_namespaced_pod(namespace, label_selector=f"job-name={name}").items:
                if found.status.phase == "Succeeded":
                    return read_log(api, found)
                if found.status.phase == "Failed":
                    raise Fault(f"It failed: {''.join(read_log(api, found)[-1:]) or found.status.message}")
                why = why_waiting(found) or f"It is still {found.status.phase.lower()}."
            time.sleep(1)
        raise Fault(why)
    finally:
        client.BatchV1Api(api).delete_namespaced_job(name, namespace, propagation_policy="Background")
