"""Recognise a full disk or a lost server, under the layers of exceptions that the libraries wrap them in."""

import os
import re
import tempfile

from slimgate.core.base.errors import causes
from slimgate.core.base.secrets import redact, without_credentials

_DISK_FULL = re.compile(
    r"No space left on device|Disk quota exceeded|database or disk is full|No usable temporary directory", re.IGNORECASE
)
_REQUEST_FAILED = re.compile(r"API request to .* failed with")
_CAUSE = re.compile(
    r"Connection refused|timed out|Failed to resolve|certificate verify failed|error code \d+|\d+ error"
)
_LONGEST_CAUSE = 2000  # This counts characters.
_NOTHING_LOST = "Finished steps are kept, so repeating the command goes on from there."


def explain_outage(error: BaseException) -> str | None:
    text = "\n".join(map(str, causes(error)))
    if _DISK_FULL.search(text):
        return (
            f"A disk is full: that of the workspace, of --out or of {tempfile.tempdir or 'temporary files'}. "
            f"Free some space, for example with `slimgate gc`. {_NOTHING_LOST}"
        )
    if _REQUEST_FAILED.search(text):
        cause = found.group() if (found := _CAUSE.search(text)) else "no answer"
        return f"Cannot use the MLflow server at {tracking_address()} ({cause}). {_NOTHING_LOST}"
    return None


def cause_of(error: BaseException) -> str:
    """Why a run ended, in words that may be stored and sent."""
    if isinstance(error, KeyboardInterrupt):
        return "It was stopped by a signal."
    return redact(explain_outage(error) or str(error) or repr(error))[:_LONGEST_CAUSE]


def tracking_address() -> str:
    return without_credentials(os.environ.get("MLFLOW_TRACKING_URI", "")).rstrip("/")
