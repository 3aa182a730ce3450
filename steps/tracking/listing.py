"""Runs and versions as plain values, for the command line."""

import json
import re
from datetime import UTC, datetime
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion

from slimgate.core.base.errors import InputError
from slimgate.core.base.secrets import redact
from slimgate.steps.tracking import tags
from slimgate.steps.tracking.aliases import Aliases
from slimgate.steps.tracking.queries import get_version, if_exists, our_runs, versions_of


def describe_run(run: Run) -> dict[str, Any]:
    labels = run.data.tags
    return {
        "id": run.info.run_id,
        "name": run.info.run_name,
        "started": _time(run.info.start_time),
        "status": run.info.status,
        "parent": labels.get("mlflow.parentRunId"),
        "verdict": labels.get(tags.VERDICT),
        "version": labels.get(tags.VERSION),
        "decision": labels.get(tags.DECISION),
        "reason": labels.get(tags.REASON),
        "error": redact(labels[tags.ERROR]) if tags.ERROR in labels else None,
        "data_sha256": labels.get(tags.DATA),
        "hardware": labels.get(tags.HARDWARE),
        "workload": labels.get("slimgate.workload"),
        "metric": run.data.params.get("metric"),
        # Curves and timings of steps have a slash in their names.
        "metrics": {name: value for name, value in sorted(run.data.metrics.items()) if "/" not in name},
    }


def in_registry_now(run: dict[str, Any]) -> dict[str, Any]:
    """A described run with its version's present aliases and decision, which a person may have changed since."""
    if not run["version"]:
        return run | {"aliases": []}
    _, name, number = run["version"].split("/")
    version = if_exists(MlflowClient().get_model_version, name, number)
    if version is None:
        return run | {"aliases": [], "decision": "deleted", "reason": None}
    standing = {
        key: version.tags.get(tag, run[key]) for key, tag in {"decision": tags.DECISION, "reason": tags.REASON}.items()
    }
    return run | standing | {"aliases": sorted(version.aliases)}


def describe_model(name: str) -> dict[str, Any]:
    aliases = Aliases(name)
    current = aliases.current()
    versions = [
        {
            "version": int(version.version),
            "created": _time(version.creation_timestamp),
            "aliases": sorted(alias for alias, number in current.items() if number == int(version.version)),
            "description": version.description,
            "verdict": version.tags.get(tags.VERDICT),
            "decision": "broken" if tags.BROKEN in version.tags else version.tags.get(tags.DECISION),
            "reason": version.tags.get(tags.BROKEN) or version.tags.get(tags.REASON),
            "run": version.run_id,
            "scores": _scores_of(version),
        }
        for version in versions_of(name)
    ]
    return {"name": name, "aliases": current, "versions": versions, "history": [dict(x) for x in aliases.history()]}


def _scores_of(version: ModelVersion) -> list[dict[str, Any]]:
    """Its verdict and its checks on new data, oldest first."""
    return [json.loads(version.tags[key]) for key in sorted(version.tags) if key.startswith(tags.SCORE)]


def find_run(reference: str) -> Run:
    """Finds a run by its id or the start of that, by its name, or by the URI of its version."""
    if reference.startswith("models:/"):
        run = if_exists(MlflowClient().get_run, find_version(reference).run_id or "none")
        found = [run] if run else []
    else:
        found = [run for run in our_runs() if run.info.run_id.startswith(reference) or run.info.run_name == reference]
    if len(found) > 1:
        raise InputError(f"{reference!r} fits {len(found)} runs. Give more of an id; `slimgate runs` lists them.")
    if not found:
        raise InputError(f"There is no run {reference!r}. `slimgate runs` lists them.")
    return found[0]


def find_version(uri: str) -> ModelVersion:
    parts = re.fullmatch(r"models:/([^/@]+)(?:/([0-9]{1,9})|@(.+))", uri)
    if not parts:
        raise InputError(f"{uri} is neither models:/NAME/VERSION nor models:/NAME@ALIAS.")
    name, number, alias = parts.groups()
    current = Aliases(name).current()
    if alias and alias not in current:
        raise InputError(f"No version of {name} has the alias {alias}.")
    return get_version(name, current[alias] if alias else int(number))


def _time(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="seconds")
