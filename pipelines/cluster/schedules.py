"""Runs that the cluster starts by the clock."""

from typing import Any

from zenml.client import Client
from zenml.config.schedule import Schedule
from zenml.models import ScheduleResponse
from zenml.orchestrators import BaseOrchestrator, PipelineSubmissionError
from zenml.utils.pagination_utils import depaginate

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import Recipe
from slimgate.pipelines.cluster.deployment import Deployment
from slimgate.pipelines.cluster.failures import record_stop
from slimgate.pipelines.cluster.orchestrator import Orchestrator
from slimgate.pipelines.cluster.stack import activate_stack


def create_schedule(deployment: Deployment, recipe: Recipe, name: str, cron: str) -> None:
    if _named(name):
        raise InputError(f"The schedule {name} exists. To change it, delete it and create it again.")
    # Imported here so that listing and deleting do not wait for PyTorch.
    from slimgate.pipelines.cluster.configuration import placed_pipeline

    _, orchestrator = activate_stack(deployment)
    try:
        placed_pipeline(recipe, deployment, orchestrator, Schedule(name=name, cron_expression=cron))(recipe)
    except BaseException as error:
        # ZenML would list a schedule that the cluster never got.
        for schedule in _named(name):
            Client().zen_store.delete_schedule(schedule.id, soft=False)
        if isinstance(error, PipelineSubmissionError):
            raise InputError(str(error)) from error
        raise


def list_schedules() -> list[dict[str, Any]]:
    """Lists the schedules of all profiles that share the ZenML server."""

    def describe(schedule: ScheduleResponse) -> dict[str, Any]:
        runs = Client().list_pipeline_runs(schedule_id=schedule.id, sort_by="desc:created", size=1)
        last = runs.items[0] if runs.items else None
        return {
            "name": schedule.name,
            "cron": schedule.cron_expression,
            "runs": runs.total,
            "last_run": last.name if last else None,
            "last_status": last.status.value if last else None,
        }

    return [describe(schedule) for schedule in _ours()]


def delete_schedule(name: str) -> None:
    """A tick that is running ends with it."""
    client = Client()
    if not (found := _named(name)):
        raise InputError(f"There is no schedule {name}. There are: {', '.join(x.name for x in _ours()) or 'none'}.")
    (schedule,) = found
    (component,) = client.list_stack_components(id=schedule.orchestrator_id, hydrate=True).items
    orchestrator = BaseOrchestrator.from_model(component)
    assert isinstance(orchestrator, BaseOrchestrator) and isinstance(orchestrator, Orchestrator)
    orchestrator.delete_schedule(schedule)
    for run in depaginate(client.list_pipeline_runs, schedule_id=schedule.id, in_progress=True, hydrate=True):
        orchestrator.cancel(run)
        record_stop(run.id, "Its schedule was deleted.")
    client.zen_store.delete_schedule(schedule.id, soft=False)


def _ours() -> list[ScheduleResponse]:
    client = Client()
    orchestrators = {x.id for x in depaginate(client.list_stack_components, flavor="startswith:slimgate-")}
    return [x for x in depaginate(client.list_schedules, hydrate=True) if x.orchestrator_id in orchestrators]


def _named(name: str) -> list[ScheduleResponse]:
    return [schedule for schedule in _ours() if schedule.name == name]
