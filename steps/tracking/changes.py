"""What has changed since a model's last run: the data, the teacher, the recipe, the code or the hardware."""

import json
from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities import Run

from slimgate.core.config.recipe import Recipe
from slimgate.core.reports.start import Start
from slimgate.steps.tracking import tags
from slimgate.steps.tracking.queries import champion_of, if_exists, our_runs
from slimgate.steps.tracking.runs import recipe_parameters

DATA, TEACHER, RECIPE, CODE, HARDWARE = "data", "teacher", "recipe", "code", "hardware"
# Where the teacher and the data lie is no change, and neither is what happens to a model once it is made.
_NOT_THE_RECIPE = ("model.id", "data.path", "data.workers", "benchmark.", "tracking.", "promotion.")
_NO_RECIPE_KEYS = ("shipped_precision", "metric")
_KEYS_NAMED = 4


def last_run(name: str) -> Run | None:
    """The latest that came as far as the registry. One of a sweep counts only as the origin of a first champion."""
    prefix = f"models:/{name}/"
    # In LIKE, an underscore of the name stands for any character.
    found = our_runs(also=f"tags.`{tags.VERSION}` LIKE '{prefix}%' AND params.`promotion.mode` != 'off'")
    if last := next((run for run in found if run.data.tags[tags.VERSION].startswith(prefix)), None):
        return last
    champion = champion_of(name)
    is_ours = champion and champion.run_id and tags.BUNDLE in champion.tags
    return if_exists(MlflowClient().get_run, champion.run_id) if champion and is_ours else None


def start_of(run: Run) -> Start:
    """A run of an earlier release always began from scratch."""
    return Start.model_validate_json(run.data.tags.get(tags.START, "{}"), extra="ignore")


def find_changes(last: Run, lineage: Mapping[str, str], recipe: Recipe, samples: int) -> dict[str, str]:
    """Gives a few words on each kind of change. `lineage` has this run's tags, and `samples` counts its data."""
    before, changes = last.data.tags, {}

    def differs(*names: str) -> bool:
        """A tag that the last run's release did not write shows no change."""
        return any(before.get(name, lineage[name]) != lineage[name] for name in names)

    is_other_code = differs(tags.CODE, tags.LIBRARIES)
    if differs(tags.DATA, tags.REPORTING_SETS):
        splits = last.inputs.dataset_inputs if last.inputs else []
        had = sum(json.loads(split.dataset.profile or "{}").get("num_rows", 0) for split in splits)
        counts = f" ({had:,} samples before, and {samples:,} now)" if had and had != samples else ""
        changes[DATA] = f"the data has changed{counts}"
    if differs(tags.TEACHER):
        changes[TEACHER] = "the teacher has other weights"
    elif differs(tags.SOURCE) and not is_other_code:
        changes[TEACHER] = "the teacher has other settings"
    if keys := _changed_keys(last.data.params, recipe_parameters(recipe), is_other_code):
        more = f" and {len(keys) - _KEYS_NAMED} more" if len(keys) > _KEYS_NAMED else ""
        changes[RECIPE] = f"the recipe has changed ({', '.join(keys[:_KEYS_NAMED])}{more})"
    if is_other_code:
        changes[CODE] = "the code has changed (slimgate, a library or your own module)"
    if differs(tags.HARDWARE, tags.MACHINE):
        changes[HARDWARE] = f"the hardware has changed (it was {before[tags.HARDWARE]})"
    return changes


def _changed_keys(before: Mapping[str, str], now: Mapping[str, str], is_other_code: bool) -> list[str]:
    """Another release has other keys, and that is no doing of the recipe."""
    keys = before.keys() & now.keys() if is_other_code else before.keys() | now.keys()
    counted = (key for key in keys if not key.startswith(_NOT_THE_RECIPE) and key not in _NO_RECIPE_KEYS)
    return sorted(key for key in counted if before.get(key) != now.get(key))
