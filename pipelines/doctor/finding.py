from collections.abc import Callable
from typing import Literal

from slimgate.core.base.record import Record
from slimgate.core.base.secrets import redact


class Finding(Record):
    subject: str
    state: Literal["ok", "absent", "FAILED"]  # What is absent is needed only by some recipes.
    detail: str
    remedy: str = ""


def attempt(subject: str, probe: Callable[[], str], remedy: str, needed: bool = True) -> Finding:
    try:
        return Finding(subject=subject, state="ok", detail=probe())
    except Exception as error:
        cause = redact((str(error).strip() or repr(error)).splitlines()[0])[:300]
        return Finding(subject=subject, state="FAILED" if needed else "absent", detail=cause, remedy=remedy)
