"""How ZenML and MLflow are set up, wherever a run takes place. They read their variables on import."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

from slimgate.core.base.secrets import redact, redacting_errors

# Capturing the terminal would break the progress bars, and the figures travel as artifacts.
RUN_OPTIONS: dict[str, Any] = dict.fromkeys(
    ("enable_step_logs", "enable_pipeline_logs", "enable_artifact_metadata", "enable_artifact_visualization"), False
)
# MLflow's own defaults wait four minutes for a server that is down. These wait half a minute.
_PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "5", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        indent = "" if getattr(record, "heading", False) else "  "
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(f"{indent}{label}{record.getMessage()}", file=sys.stderr)


class _RedactingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def redacted_terminal(prints_data: bool = False) -> Iterator[None]:
    """Redacts secrets from the terminal, also in what libraries and the user's code print.

    Answers and JSON on the standard output are exact.
    """
    errors, output = (cast(TextIO, _RedactingStream(stream)) for stream in (sys.stderr, sys.stdout))
    with redacting_errors(), redirect_stderr(errors), nullcontext() if prints_data else redirect_stdout(output):
        yield


def own_the_terminal(verbose: bool) -> None:
    """Show slimgate's own messages, and keep those of libraries away."""
    log = logging.getLogger("slimgate")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)
    if hasattr(sys.stdout, "reconfigure"):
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


@contextmanager
def importing() -> Iterator[None]:
    """Imports create millions of objects that live to the end, and the collector would walk them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def configure_mlflow() -> None:
    os.environ.update({name: value for name, value in _PATIENCE.items() if name not in os.environ})
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true")


def forget_own_zenml() -> None:
    """The user's own ZenML server or stack has no say in slimgate's runs."""
    for name in [name for name in os.environ if name.startswith(("ZENML_STORE_", "ZENML_ACTIVE_", "ZENML_LOCAL_"))]:
        del os.environ[name]


def house_zenml(home: Path) -> None:
    (home / "repository").mkdir(parents=True, exist_ok=True)
    os.environ.update(
        ZENML_CONFIG_PATH=str(home),
        # Otherwise ZenML looks for a .zen folder above the current one, and rewrites it.
        ZENML_REPOSITORY_PATH=str(home / "repository"),
        ZENML_ANALYTICS_OPT_IN="false",
    )


def import_zenml() -> None:
    repository = Path(os.environ["ZENML_REPOSITORY_PATH"])
    (repository / ".zen").mkdir(exist_ok=True)
    from zenml.utils import source_utils

    from slimgate.pipelines.zenml_patches import hasten_zenml

    # With no code under the source root, steps are recorded by their installed names.
    source_utils.set_custom_source_root(str(repository))
    hasten_zenml()
