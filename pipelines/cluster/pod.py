"""The entry point of every pod: `step`, `orchestrate` or `doctor`."""

import argparse
import importlib
import os
import socket
import sys
import traceback
from contextlib import nullcontext
from uuid import UUID

from slimgate.core.base.errors import Fault, InputError, Withheld
from slimgate.pipelines.libraries import configure_mlflow, importing, own_the_terminal, redacted_terminal
from slimgate.pipelines.status import BAD_INPUT, BUSY, DONE, FAILED
from slimgate.steps.alerts import alerting_if_failed
from slimgate.steps.faults import explain_outage


def main() -> int:
    # The alert is for a pod that cannot even record its failure, as when ZenML's server is down.
    with redacted_terminal(), alerting_if_failed(f"The pod {socket.gethostname()}"):
        return _play(sys.argv.pop(1))


def _play(role: str) -> int:
    own_the_terminal(verbose=False)
    configure_mlflow()
    if role == "doctor":
        from slimgate.pipelines.doctor.inside import report

        return report(*sys.argv[1:])
    if role == "orchestrate":
        os.environ["ZENML_LOGGING_VERBOSITY"] = "ERROR"  # Only it can tell why a pod was killed.
    with importing():
        from slimgate.pipelines.cluster.connection import open_zenml

        open_zenml()
        from slimgate.pipelines.zenml_patches import check_cache_hits

    check_cache_hits()
    parser = argparse.ArgumentParser()
    parser.add_argument("--snapshot_id", type=UUID, required=True)
    parser.add_argument("--step_name")
    arguments, _ = parser.parse_known_args()
    return _orchestrate() if role == "orchestrate" else _run_step(arguments.snapshot_id, arguments.step_name)


def require_gpus(count: int) -> None:
    """Or the device `auto` would train on the CPU of a node whose driver is broken."""
    import torch

    if not torch.cuda.is_available() or torch.cuda.device_count() < count:
        raise Fault(f"This pod was given {count} GPUs, and PyTorch cannot use them. `slimgate doctor --on` says why.")


def _require_same_code(run_id: UUID) -> None:
    """Nodes keep an image by its tag, and results of an old one would be cached as those of the new."""
    from zenml.client import Client

    (first,) = Client().list_run_steps(pipeline_run_id=run_id, name="fingerprint", status="completed").items
    if not first.outputs["code"][0].load().is_here:
        raise Fault("This node has another build of the image than the run began with. Give each build its own tag.")


def _run_step(snapshot_id: UUID, name: str) -> int:
    """Runs a step as ZenML's own entry point does, but with the code that is in the image."""
    from zenml.client import Client
    from zenml.exceptions import RunInterruptedException
    from zenml.execution.step.utils import launch_step
    from zenml.models import PipelineRunResponse

    from slimgate.pipelines.cluster.failures import record_failure
    from slimgate.pipelines.cluster.placement import GPUS_VARIABLE, RUN_VARIABLE

    client = Client()
    snapshot = client.zen_store.get_snapshot(snapshot_id, step_configuration_filter=[name])
    step = snapshot.step_configurations[name]
    with importing():
        ours = client.active_stack.orchestrator.get_orchestrator_run_id()
        importlib.import_module(step.spec.source.module)

    def started() -> list[PipelineRunResponse]:
        """Nothing, or this pod's run."""
        return client.list_pipeline_runs(snapshot_id=snapshot_id, orchestrator_run_id=ours).items

    # Kubeflow tries any failed pod again. Unless a command line ends that, the later tries must do no work.
    for run in started() if RUN_VARIABLE in os.environ else ():
        if run.status.is_finished:
            print(f"  {name} is not tried again, as its run has ended.", file=sys.stderr)
            return DONE if run.status.is_successful else BAD_INPUT
    try:
        # These come before ZenML knows of the step, so on Kubeflow nothing else would tell of them.
        with alerting_if_failed(f"The pod {socket.gethostname()}") if RUN_VARIABLE in os.environ else nullcontext():
            for run in started() if step.spec.upstream_steps else ():
                _require_same_code(run.id)
            if gpus := int(os.environ[GPUS_VARIABLE]):
                require_gpus(gpus)
        launch_step(snapshot, step, ours, retry=False)  # The cluster retries, in a new pod.
    except Exception as error:
        final = isinstance(error, InputError | FloatingPointError) and not explain_outage(error)
        for run in started():
            if final or run.status.is_finished:
                record_failure(run.id, error)
        if not final and not isinstance(error, Fault | InputError | RunInterruptedException):
            traceback.print_exception(error)
        print(f"  {name} failed: {error}", file=sys.stderr)
        if isinstance(error, Withheld):
            return BUSY
        return BAD_INPUT if final else FAILED
    return DONE


def _orchestrate() -> int:
    """ZenML's own loop, which starts a Job for each step that is not cached."""
    from kubernetes.client import BatchV1Api, CoreV1Api
    from zenml.client import Client
    from zenml.constants import DYNAMIC_PIPELINE_RUN_FAILED_EXIT_CODE as FAILED_FOR_GOOD
    from zenml.integrations.kubernetes import kube_utils
    from zenml.integrations.kubernetes.constants import RUN_ID_ANNOTATION_KEY
    from zenml.integrations.kubernetes.orchestrators import kubernetes_orchestrator_entrypoint as loop
    from zenml.orchestrators.utils import get_config_environment_vars

    from slimgate.pipelines.cluster.failures import failure_of, record_failure
    from slimgate.pipelines.cluster.kube import open_api
    from slimgate.pipelines.cluster.orchestrator import for_pods
    from slimgate.pipelines.cluster.placement import POD_COMMAND
    from slimgate.pipelines.zenml_patches import start_step_pods_with

    start_step_pods_with([*POD_COMMAND, "step"], for_pods(get_config_environment_vars()[0]))
    loop.main()

    api, namespace = open_api(None), dict(Client().active_stack.orchestrator.config)["kubernetes_namespace"]
    job = kube_utils.get_parent_job_name(CoreV1Api(api), socket.gethostname(), namespace)
    notes = BatchV1Api(api).read_namespaced_job(job, namespace).metadata.annotations
    run = Client().get_pipeline_run(notes[RUN_ID_ANNOTATION_KEY], hydrate=False)
    if run.status.is_successful:
        return DONE
    record_failure(run.id, failure_of(run.id, "The pod of a step did not start, or was killed."))
    return FAILED_FOR_GOOD


if __name__ == "__main__":
    sys.exit(main())
