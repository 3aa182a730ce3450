"""Show slimgate's own messages, and keep those of libraries away."""

import io
import logging
import os
import sys
import warnings


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        indent = "" if getattr(record, "heading", False) else "  "
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(f"{indent}{label}{record.getMessage()}", file=sys.stderr)


def own_the_terminal(verbose: bool) -> None:
    """The libraries read these variables when they are imported, so this comes first."""
    log = logging.getLogger("slimgate")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII locale must not fail a finished run over a ×.
    os.environ["ZENML_ENABLE_RICH_TRACEBACK"] = "false"
    if not verbose:
        warnings.simplefilter("ignore")
        os.environ.update(
            ZENML_LOGGING_VERBOSITY="CRITICAL",
            MLFLOW_LOGGING_LEVEL="ERROR",
            MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
            HF_HUB_VERBOSITY="error",
            TRANSFORMERS_VERBOSITY="error",
        )
