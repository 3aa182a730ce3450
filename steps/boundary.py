"""What holds around the work of every step, in slimgate's pipeline or in a user's own."""

from collections.abc import Iterator
from contextlib import contextmanager

from zenml.steps.step_context import StepContext

from slimgate.core.base.errors import first_line
from slimgate.core.base.progress import log
from slimgate.core.base.secrets import redacting_errors
from slimgate.core.base.threads import following_free_cores
from slimgate.steps.alerts import alert_of_failed_run


@contextmanager
def step_boundary() -> Iterator[None]:
    """ZenML stores the error that leaves a step, so its secrets must be gone by then."""
    try:
        with redacting_errors(), following_free_cores():
            yield
    except Exception as error:
        context = StepContext.get()  # None if the step is called as a plain function.
        if context and not context.step_run.is_retriable:
            try:
                alert_of_failed_run(context.pipeline_run, error)
            except Exception as trouble:  # It must not take the place of the step's own error.
                log.warning("ZenML could not be asked about this run's alerts: %s", first_line(trouble))
        raise
