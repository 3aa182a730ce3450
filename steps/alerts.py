"""Tell someone what an unattended run came to: by a webhook, and by the alerter of the ZenML stack.

A failure passes several places that could tell of it, from the step to the command line. The first one does, and
leaves a mark on the error and on the ZenML run. This file imports no ZenML, as a run may fail before that is set up.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from slimgate.core.base.errors import Withheld, causes, first_line
from slimgate.core.base.progress import log
from slimgate.core.base.secrets import redact
from slimgate.steps.faults import cause_of

if TYPE_CHECKING:
    from zenml.models import PipelineRunResponse

    from slimgate.core.config.recipe import PromotionConfig
    from slimgate.core.reports.report import Report

WEBHOOK = "SLIMGATE_ALERT_WEBHOOK"
_TOLD = "slimgate_alerted"  # An attribute of an error, and a key of a ZenML run's metadata.
_WEBHOOK_SECONDS = 10


def alert_of(report: "Report", config: "PromotionConfig") -> None:
    """A run that changes nothing and needs nobody stays silent."""
    version, promotion = report.registered_model, report.promotion
    if broken := report.broken_limits(config):
        post(f"{version} missed its target: {'; '.join(broken)}.")
    elif promotion and promotion.decision == "promoted":
        post(f"{version} is the new champion: {report.speedup:.2f}× in {report.precision}, {report.quality}.")
    elif promotion and promotion.decision in ("pending", "incomparable"):
        post(f"{version} waits for a person: {promotion.reason}.")


@contextmanager
def alerting_if_failed(subject: str) -> Iterator[None]:
    """`subject` begins the message, as in "The run nightly-1"."""
    try:
        yield
    except BaseException as error:
        # Whoever presses Ctrl-C knows of it. A scheduler's SIGTERM is a subclass of that error.
        was_meant = type(error) is KeyboardInterrupt or isinstance(error, SystemExit)
        if not was_meant and not any(hasattr(cause, _TOLD) for cause in causes(error)):
            post(_describe(subject, error))
            _mark_as_told(error)
        raise


def alert_of_failed_run(run: "PipelineRunResponse", error: BaseException) -> None:
    """Once for each run, though several pods and the command line may all notice its end."""
    from zenml.client import Client
    from zenml.enums import MetadataResourceTypes
    from zenml.models import RunMetadataResource

    if _TOLD in Client().get_pipeline_run(run.id).run_metadata:
        _mark_as_told(error)
    elif post(_describe(f"The run {run.name}", error)):
        _mark_as_told(error)
        resource = RunMetadataResource(id=run.id, type=MetadataResourceTypes.PIPELINE_RUN)
        Client().create_run_metadata({_TOLD: True}, [resource])


def _mark_as_told(error: BaseException) -> None:
    vars(error)[_TOLD] = True


def _describe(subject: str, error: BaseException) -> str:
    ending = "has no verdict yet" if isinstance(error, Withheld) else "failed"
    return f"{subject} {ending}. {cause_of(error)}"


def post(message: str) -> bool:
    """Whether any channel took the message. One that fails is only a warning, as the run's work must not be lost."""
    message, is_delivered = f"slimgate: {redact(message)}", False
    channels: dict[str, Callable[[str], bool]] = {"webhook": _post_to_webhook, "ZenML alerter": _post_to_alerter}
    for name, send in channels.items():
        try:
            is_delivered |= send(message)
        except Exception as error:  # Each alerter has a library of its own.
            log.warning("The %s did not deliver this: %s (%s)", name, message, first_line(error))
    return is_delivered


def _post_to_webhook(message: str) -> bool:
    if not (address := os.environ.get(WEBHOOK)):
        return False
    import requests

    try:
        requests.post(address, json={"text": message}, timeout=_WEBHOOK_SECONDS).raise_for_status()
    except requests.RequestException as error:
        # Its own message quotes a part of the address, and that is the webhook's secret.
        cause = type(error).__name__ if error.response is None else f"status {error.response.status_code}"
        raise ConnectionError(cause) from None
    return True


def _post_to_alerter(message: str) -> bool:
    module = sys.modules.get("zenml.client")
    client = module and module.Client.get_instance()
    if not client or not (alerter := client.active_stack.alerter):
        return False
    if not alerter.post(message, None):
        raise ConnectionError(f"{alerter.name} reports a failure")
    return True
