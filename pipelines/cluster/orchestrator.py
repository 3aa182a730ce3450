"""What slimgate needs of an orchestrator, beyond ZenML's own interface."""

from abc import ABC, abstractmethod
from typing import Any

from zenml.models import PipelineRunResponse

from slimgate.pipelines.cluster.deployment import Deployment

POLL_SECONDS = 2


class Orchestrator(ABC):
    @abstractmethod
    def pipeline_settings(self, deployment: Deployment, schedule: str | None) -> dict[str, Any]: ...

    @abstractmethod
    def follow(self, run: PipelineRunResponse) -> str | None:
        """Shows the run's progress until it ends. Gives what the back end says of a failure."""

    @abstractmethod
    def cancel(self, run: PipelineRunResponse) -> None:
        """Ends its pods."""


def for_pods(environment: dict[str, str]) -> dict[str, str]:
    """Drops this machine's address for ZenML, and its token. Pods get theirs from the profile and a Secret."""
    return {name: value for name, value in environment.items() if not name.startswith("ZENML_STORE_")}
