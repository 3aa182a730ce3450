"""The hashes by which a model that a person took out of service is known again. Registries hold them for good."""

from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_json

from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Recipe
from slimgate.core.models.bundle import Bundle

_FIRST_KEYS = yaml.safe_load(Path(__file__).with_name("first_keys.yaml").read_bytes())
_NOT_INPUTS: dict[str, Any] = {"model": {"id"}, "data": {"path"}} | dict.fromkeys(
    ("benchmark", "tracking", "promotion"), True
)


def hash_inputs(teacher_sha256: str, data_sha256: str, recipe: Recipe) -> str:
    """The code is no part of it, so an upgrade lifts no guard."""
    return hash_parts([teacher_sha256, data_sha256, _lasting_json(recipe, "recipe", _NOT_INPUTS)])


def hash_bundle(bundle: Bundle) -> str:
    return bundle.digest_with(_lasting_json(bundle.spec, "spec"))


def _lasting_json(record: Record, kind: str, exclude: dict[str, Any] | None = None) -> bytes:
    """What the first release wrote, and of the keys added since only those that are not at their defaults."""

    def pick(first: dict[str, Any], values: dict[str, Any], changed: dict[str, Any]) -> dict[str, Any]:
        later = {key: changed[key] for key in sorted(changed.keys() - first.keys())}
        return {
            key: pick(inner, values[key], changed.get(key, {})) if inner else values[key]
            for key, inner in first.items()
            if key in values
        } | later

    dumps = (record.model_dump(mode="json", exclude=exclude, exclude_defaults=brief) for brief in (False, True))
    return to_json(pick(_FIRST_KEYS[kind], *dumps))
