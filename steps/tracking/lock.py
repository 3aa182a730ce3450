"""A lock in the registry itself, which every machine that shares the registry sees.

Aliases have no compare-and-set. Creating a registered model is atomic, so a short-lived one serves as the lock.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow import MlflowClient, get_registry_uri
from mlflow.exceptions import MlflowException

from slimgate.core.base.progress import log
from slimgate.steps.tracking.queries import if_exists

LOCK_SUFFIX = ".slimgate-lock"  # Every release that shares a registry must take the same one.
UNITY_LOCK_SUFFIX = "_slimgate_lock"  # In Unity Catalog, a dot would add a fourth level to catalog.schema.model.
_ABANDONED_SECONDS = 60.0  # It is held for a few requests, never while a model is measured.
_POLL_SECONDS = 0.1


def lock_suffix() -> str:
    return UNITY_LOCK_SUFFIX if get_registry_uri().partition(":")[0] in ("databricks-uc", "uc") else LOCK_SUFFIX


@contextmanager
def registry_lock(model: str) -> Iterator[None]:
    client, name, token = MlflowClient(), model + lock_suffix(), uuid.uuid4().hex

    def holder() -> str | None:
        found = if_exists(client.get_registered_model, name)
        return None if found is None else str(found.tags.get("holder"))

    # By our own clock, as that of the server may differ.
    seen, since = None, time.monotonic()
    try:
        while not create_model(name, {"holder": token}) and (current := holder()) != token:
            if current != seen:
                seen, since = current, time.monotonic()
            elif current and time.monotonic() - since > _ABANDONED_SECONDS:
                log.warning("A stopped process left %s locked; taking the lock over.", model)
                if_exists(client.delete_registered_model, name)
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        if holder() == token:
            client.delete_registered_model(name)


def create_model(name: str, tags: dict[str, str] | None = None) -> bool:
    """False if it existed."""
    try:
        MlflowClient().create_registered_model(name, tags)
    except MlflowException as error:
        # MLflow looks up the model that was in the way, and reports it missing if it has gone since.
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "RESOURCE_DOES_NOT_EXIST"):
            raise
        return False
    return True
