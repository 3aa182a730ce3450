"""Tell someone what an unattended run came to, if the ZenML stack has an alerter."""

from collections.abc import Iterator
from contextlib import contextmanager

from zenml import get_step_context
from zenml.client import Client

from slimgate.core.base.errors import Withheld, first_line
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import PromotionConfig
from slimgate.core.reports.report import Report


def alert_of(report: Report, config: PromotionConfig) -> None:
    if broken := report.broken_limits(config):
        _post(f"{report.registered_model} missed its target: {'; '.join(broken)}.")
    elif report.promotion and report.promotion.decision == "promoted":
        figures = f"{report.speedup:.2f}× in {report.precision}, {report.quality}"
        _post(f"{report.registered_model} is the new champion: {figures}.")


@contextmanager
def alerting_if_withheld() -> Iterator[None]:
    try:
        yield
    except Withheld as error:
        _post(f"The run {get_step_context().pipeline_run.name} has no verdict yet. {error}")
        raise


def _post(message: str) -> None:
    if not (alerter := Client().active_stack.alerter):
        return
    try:
        problem = None if alerter.post(f"slimgate: {message}", None) else "it reports a failure"
    except Exception as error:  # Each has a library of its own. The run's work is done, and must not be lost.
        problem = first_line(error)
    if problem:
        log.warning("The alerter %s did not deliver this: %s (%s)", alerter.name, message, problem)
