"""Look things up in MLflow."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList

from slimgate.core.base.errors import InputError
from slimgate.steps.tracking import tags

Found = TypeVar("Found")


def every(search: Callable[..., PagedList[Found]], *arguments: Any, **options: Any) -> Iterator[Found]:
    page = search(*arguments, **options)
    yield from page
    while page.token:
        page = search(*arguments, **options, page_token=page.token)
        yield from page


def if_exists(get: Callable[..., Found], *arguments: Any) -> Found | None:
    try:
        return get(*arguments)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def get_version(name: str, number: int) -> ModelVersion:
    version = if_exists(MlflowClient().get_model_version, name, str(number))
    if version is None:
        raise InputError(f"{name} has no version {number}.")
    return version


def champion_of(name: str) -> ModelVersion | None:
    model = if_exists(MlflowClient().get_registered_model, name)
    number = model.aliases.get(tags.CHAMPION) if model else None
    return get_version(name, int(number)) if number else None


def versions_of(name: str, tag: str | None = None, value: str = "") -> list[ModelVersion]:
    """Oldest first."""
    wanted = f"name = {name!r}" + (f" AND tags.`{tag}` = '{value}'" if tag else "")
    return sorted(every(MlflowClient().search_model_versions, wanted), key=lambda version: int(version.version))


def our_runs(experiment: str | None = None, also: str = "") -> Iterator[Run]:
    """Newest first. `also` is a further filter."""
    client = MlflowClient()
    ids = [found.experiment_id for found in every(client.search_experiments) if experiment in (None, found.name)]
    if experiment and not ids:
        raise InputError(f"There is no experiment {experiment}.")
    wanted = f"tags.`{tags.KIND}` LIKE '%'" + (f" AND {also}" if also else "")
    return every(client.search_runs, ids, wanted, max_results=200) if ids else iter(())
