"""A stage's arguments and results as files, for other processes."""

from pathlib import Path
from typing import Any

from slimgate.core.base.errors import Fault, InputError
from slimgate.core.base.record import Record

# Failures with a message for the user, which the first rank passes back.
EXPLAINED: dict[str, type[Exception]] = {kind.__name__: kind for kind in (InputError, Fault, FloatingPointError)}


class Job(Record):
    stage: str
    checkpoint: Path | None
    verbose: bool


class Failure(Record):
    kind: str
    message: str


def save(value: Any, path: Path) -> None:
    if isinstance(value, Record):
        path.write_bytes(value.model_dump_json().encode())
    else:
        value.save(path)


def load(kind: Any, path: Path) -> Any:
    return kind.model_validate_json(path.read_bytes()) if issubclass(kind, Record) else kind.open(path)
