"""Moves of the champion that a person asks for."""

from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from slimgate.core.base.errors import Fault, InputError
from slimgate.core.base.progress import log
from slimgate.core.reports.output import read_report
from slimgate.steps.tracking import tags
from slimgate.steps.tracking.aliases import Action, Aliases, predecessors
from slimgate.steps.tracking.packaging import read_policy
from slimgate.steps.tracking.promotion import Incomparable, check_comparable
from slimgate.steps.tracking.queries import get_version
from slimgate.steps.tracking.runs import user_name
from slimgate.steps.tracking.versions import BrokenVersion, downloaded, proven


def approve(name: str, number: int | None, reason: str | None, force: bool) -> tuple[int | None, int]:
    """Gives the old champion and the new. Without a number, the pending version is meant."""
    aliases = Aliases(name)
    champion, number = aliases.champion(), aliases.current().get(tags.PENDING) if number is None else number
    if number is None:
        raise InputError(f"No version of {name} waits for approval. Name one; `slimgate models` lists them.")
    version = get_version(name, number)
    if number == champion:
        return champion, number
    with proven(version) as folder:
        objection = _objection(version, folder, champion)
    if objection and not force:
        raise InputError(f"Version {number} is not promoted: {objection}. --force overrules that.")
    why = (reason or "approved") + (f" (forced, although {objection})" if objection else "")
    return _move(aliases, number, champion, "manual", why)


def roll_back(name: str, reason: str | None) -> tuple[int | None, int]:
    aliases = Aliases(name)
    history = aliases.history()
    for number in predecessors(history):
        try:
            with proven(get_version(name, number)):
                return _move(aliases, number, history[-1].version, "rollback", reason or "rolled back")
        except (BrokenVersion, InputError) as error:
            log.warning("%s It is passed over.", error)
    raise InputError(f"{name} has no earlier champion to go back to.")


def _objection(version: ModelVersion, folder: Path, champion: int | None) -> str | None:
    decision = version.tags.get(tags.DECISION)
    if tags.BUNDLE not in version.tags:
        return "it is not from slimgate"
    if decision == "rejected":
        return str(version.tags[tags.REASON])
    if decision == "pending" and version.tags[tags.RIVAL] != str(champion):
        return "the champion has changed since it was compared"
    try:
        if decision != "pending" and (broken := read_report(folder).broken_limits(read_policy(folder))):
            return "; ".join(broken)
    except InputError:
        return "its report cannot be read, so its limits cannot be checked"
    if champion is not None:
        rival = get_version(version.name, champion)
        try:
            with downloaded(rival) as theirs:
                check_comparable(rival, theirs, folder)
        except Incomparable as why:
            return f"the champion, version {champion}, {why}"
        except BrokenVersion:
            return None  # Anything that works is better.
    return None


def _move(aliases: Aliases, number: int, champion: int | None, action: Action, why: str) -> tuple[int | None, int]:
    if not aliases.crown(number, champion, action, user_name(), why):
        raise Fault(f"The champion of {aliases.name} changed just now, so nothing was moved. Look again.")
    return champion, number
