"""ZenML's Kubernetes orchestrator, with slimgate's entry point in its pods and no token in their environment."""

import sys
import time
from collections import Counter
from typing import Any

from kubernetes import client
from zenml.integrations.kubernetes import kube_utils
from zenml.integrations.kubernetes.constants import KUBERNETES_CRON_JOB_METADATA_KEY, ORCHESTRATOR_ANNOTATION_KEY
from zenml.integrations.kubernetes.flavors import KubernetesOrchestratorFlavor
from zenml.integrations.kubernetes.orchestrators import KubernetesOrchestrator
from zenml.models import PipelineRunResponse, PipelineSnapshotResponse
from zenml.orchestrators import SubmissionResult

from slimgate.core.base.progress import log
from slimgate.pipelines.cluster.deployment import ORCHESTRATOR_ACCOUNT, STEP_ACCOUNT, Deployment
from slimgate.pipelines.cluster.kube import open_api, read_log, why_waiting
from slimgate.pipelines.cluster.orchestrator import POLL_SECONDS, Orchestrator, for_pods
from slimgate.pipelines.cluster.placement import POD_COMMAND, orchestrator_pod_settings
from slimgate.pipelines.status import BAD_INPUT

# An eviction is no failure, and bad input is not worth another try.
STEP_FAILURE_POLICY = {
    "rules": [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"containerName": "main", "operator": "In", "values": [BAD_INPUT]}},
    ]
}
_KEPT_SECONDS = 24 * 3600
_SLOW_START_SECONDS = 60


class OnKubernetes(KubernetesOrchestrator, Orchestrator):
    validator = None  # The image is given, so the stack needs neither a builder nor a registry.

    def get_kube_client(self, incluster: bool | None = None) -> client.ApiClient:
        if incluster:
            return super().get_kube_client(incluster)
        self._k8s_client = self._k8s_client or open_api(self.config.kubernetes_context)
        return self._k8s_client

    def pipeline_settings(self, deployment: Deployment, schedule: str | None) -> dict[str, Any]:
        return {
            "synchronous": False,
            "service_account_name": ORCHESTRATOR_ACCOUNT,
            "step_pod_service_account_name": STEP_ACCOUNT,
            "orchestrator_pod_settings": orchestrator_pod_settings(deployment),
            "job_name_prefix": schedule,
            "job_monitoring_interval": 1,
            "concurrency_policy": "Forbid",
            "ttl_seconds_after_finished": _KEPT_SECONDS,
        }

    def _submit_orchestrator_job(
        self,
        snapshot: PipelineSnapshotResponse,
        command: list[str],
        args: list[str],
        environment: dict[str, str],
        placeholder_run: PipelineRunResponse | None = None,
    ) -> SubmissionResult | None:
        ours = [*POD_COMMAND, "orchestrate"]
        result = super()._submit_orchestrator_job(snapshot, ours, args, for_pods(environment), placeholder_run)
        if result and result.metadata:
            # Otherwise it would be that of the controller manager.
            name, zone = result.metadata[KUBERNETES_CRON_JOB_METADATA_KEY], {"spec": {"timeZone": "Etc/UTC"}}
            self._jobs().patch_namespaced_cron_job(name, self.config.kubernetes_namespace, zone)
        return result

    def follow(self, run: PipelineRunResponse) -> str | None:
        shown, said, start = Counter[str](), set[str](), time.monotonic()
        namespace, fatal = self.config.kubernetes_namespace, self.config.fail_on_container_waiting_reasons
        core = client.CoreV1Api(self.get_kube_client())
        while job := self._job(run):
            status, message = kube_utils.check_job_status(self._jobs(), core, namespace, job, fatal)
            pods = self._of_run(core.list_namespaced_pod, run)
            notes = [f"{pod.metadata.name} waits: {why}" for pod in pods if (why := why_waiting(pod))]
            if not pods and time.monotonic() - start > _SLOW_START_SECONDS:
                notes.append(f"The Job {job} has no pod yet. `kubectl describe job` says why.")
            for note in (note for note in notes if note not in said):
                log.warning("%s", note)
            said.update(notes)
            self._relay_logs(pods, shown)
            if status != kube_utils.JobStatus.RUNNING:
                return message
            time.sleep(POLL_SECONDS)
        return "Its Job was deleted."

    def cancel(self, run: PipelineRunResponse) -> None:
        """The Jobs of its steps belong to this one, and go with it."""
        if job := self._job(run):
            self._jobs().delete_namespaced_job(job, self.config.kubernetes_namespace, propagation_policy="Background")

    def _jobs(self) -> client.BatchV1Api:
        return client.BatchV1Api(self.get_kube_client())

    def _relay_logs(self, pods: list[client.V1Pod], shown: Counter[str]) -> None:
        """`shown` counts each pod's lines, and is negative once the pod has ended."""
        for pod in pods:
            name, phase = pod.metadata.name, pod.status.phase
            if phase == "Pending" or shown[name] < 0:
                continue
            try:
                lines = read_log(self.get_kube_client(), pod)
            except client.ApiException:  # An evicted pod has no log, and a lost node serves none.
                lines = []
            sys.stderr.writelines(f"{line}\n" for line in lines[shown[name] :])
            shown[name] = max(shown[name], len(lines)) if phase == "Running" else -1

    def _job(self, run: PipelineRunResponse) -> str | None:
        jobs = self._of_run(self._jobs().list_namespaced_job, run)
        return next(
            (x.metadata.name for x in jobs if ORCHESTRATOR_ANNOTATION_KEY in (x.metadata.annotations or ())), None
        )

    def _of_run(self, list_objects: Any, run: PipelineRunResponse) -> list[Any]:
        listing = kube_utils.retry_on_api_exception(list_objects)
        found = listing(namespace=self.config.kubernetes_namespace, label_selector=f"run_id={run.id}").items
        return sorted(found, key=lambda item: item.metadata.creation_timestamp)


class KubernetesFlavor(KubernetesOrchestratorFlavor):
    name = "slimgate-kubernetes"
    implementation_class = OnKubernetes

    @staticmethod
    def configuration(deployment: Deployment) -> dict[str, Any]:
        return {"kubernetes_namespace": deployment.namespace, "kubernetes_context": deployment.context}
