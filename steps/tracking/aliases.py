"""The aliases of one registered model, and the history of its champion."""

import itertools
import socket
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from mlflow import MlflowClient
from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from slimgate.core.base.errors import InputError
from slimgate.core.base.record import Record
from slimgate.steps.tracking import tags
from slimgate.steps.tracking.lock import lock_suffix, registry_lock
from slimgate.steps.tracking.queries import every, get_version, if_exists

Action = Literal["automatic", "manual", "rollback", "outside"]
_LONGEST_REASON = 700  # A tag holds 5,000 characters, and JSON may spell one with six.


class Move(Record):
    action: Action
    previous: int | None
    version: int | None
    who: str | None = None
    when: str | None = None
    why: str
    # These hashes are the new champion's. They are kept here because a version can be deleted.
    bundle: str | None = None
    inputs: str | None = None


def registered_names() -> list[str]:
    return [x.name for x in every(MlflowClient().search_registered_models) if not x.name.endswith(lock_suffix())]


class Aliases:
    """Each change names the champion that it was decided against, and does nothing if that has moved since."""

    def __init__(self, name: str) -> None:
        self.name, self._client = name, MlflowClient()

    def current(self) -> dict[str, int]:
        return {alias: int(number) for alias, number in self._model().aliases.items()}

    def champion(self) -> int | None:
        return self.current().get(tags.CHAMPION)

    def history(self) -> list[Move]:
        """Oldest first. If the alias was moved with no record, the last entry says so."""
        model = self._model()
        moves = [Move.model_validate_json(model.tags[key]) for key in _history_keys(model)]
        recorded, actual = moves[-1].version if moves else None, int(model.aliases.get(tags.CHAMPION, 0)) or None
        if recorded != actual:
            why = "moved in MLflow itself, or by a process that was stopped before it could say why"
            moves.append(Move(action="outside", previous=recorded, version=actual, why=why, **self._digests(actual)))
        return moves

    def crown(self, number: int, champion: int | None, action: Action, who: str, why: str) -> bool:
        when, why = datetime.now(UTC).isoformat(timespec="seconds"), why[:_LONGEST_REASON]
        move = Move(
            action=action,
            previous=champion,
            version=number,
            who=f"{who}@{socket.gethostname()}",
            when=when,
            why=why,
            **self._digests(number),
        )
        with registry_lock(self.name):
            if self.champion() != champion:
                return False
            earlier = self.history()
            if len(earlier) > len(_history_keys(self._model())):
                self._record(earlier[-1])
            self._client.set_registered_model_alias(self.name, tags.CHAMPION, str(number))
            self._record(move)
            # The reason of a rollback is about the version that leaves, and any other about the one that arrives.
            if action == "rollback":
                self._tag(number, "restored", f"version {champion} was rolled back", champion)
            else:
                self._tag(number, "promoted", why, champion)
            if champion is not None and action == "rollback":
                self._tag(champion, "rolled back", why, number)
            elif champion is not None:
                self._tag(champion, "replaced", f"version {number} took its place", number)
            self._keep_only(tags.CHAMPION, number)
        return True

    def set_aside(self, number: int, champion: int | None, decision: str, reason: str) -> bool:
        alias = tags.PENDING if decision == "pending" else tags.CHALLENGER
        with registry_lock(self.name):
            if self.champion() != champion:
                return False
            self._tag(number, decision, reason, champion)
            self._client.set_registered_model_alias(self.name, alias, str(number))
            self._keep_only(alias, number)
        return True

    def _model(self) -> RegisteredModel:
        model = if_exists(self._client.get_registered_model, self.name)
        if model is None:
            raise InputError(
                f"No model is registered as {self.name}. There are: {', '.join(registered_names()) or 'none'}."
            )
        return model

    def _digests(self, number: int | None) -> dict[str, Any]:
        labels = get_version(self.name, number).tags if number else {}
        return {"bundle": labels.get(tags.BUNDLE), "inputs": labels.get(tags.INPUTS)}

    def _record(self, move: Move) -> None:
        keys = _history_keys(self._model())
        position = int(keys[-1].removeprefix(tags.HISTORY)) + 1 if keys else 1
        self._client.set_registered_model_tag(self.name, f"{tags.HISTORY}{position:06}", move.model_dump_json())

    def _tag(self, number: int, decision: str, reason: str, rival: int | None) -> None:
        for key, value in {tags.REASON: reason[:5000], tags.RIVAL: str(rival), tags.DECISION: decision}.items():
            self._client.set_model_version_tag(self.name, str(number), key, value)
        # The UI's table of runs shows these too. The run may have been deleted, or lie on another server.
        if run_id := get_version(self.name, number).run_id:
            with suppress(MlflowException):
                self._client.set_tag(run_id, tags.DECISION, decision)
                self._client.set_tag(run_id, tags.REASON, reason[:5000])

    def _keep_only(self, kept: str, number: int) -> None:
        for alias, holder in self.current().items():
            if holder == number and alias in {tags.CHALLENGER, tags.PENDING} - {kept}:
                self._client.delete_registered_model_alias(self.name, alias)


def _history_keys(model: RegisteredModel) -> list[str]:
    return sorted(key for key in model.tags if key.startswith(tags.HISTORY))


def withdrawn(history: list[Move]) -> list[Move]:
    """The arrivals of those champions that a person later took out of service."""
    return [arrival for arrival, departure in itertools.pairwise(history) if departure.action != "automatic"]


def predecessors(history: list[Move]) -> list[int]:
    """The champions before this one, latest first. Going back twice goes back two, and not to and fro."""
    line: list[int | None] = []
    for move in history:
        if move.action in ("rollback", "outside") and move.version in line:
            while line[-1] != move.version:
                line.pop()
        else:
            line.append(move.version)
    return list(dict.fromkeys(number for number in reversed(line) if number and number != line[-1]))
