"""Build a recipe from nested values and dotted keys, with errors that a user can act on."""

import copy
import difflib
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from slimgate.core.base.errors import InputError
from slimgate.core.base.secrets import conceal, expand
from slimgate.core.config.recipe import Recipe, ReportingSet
from slimgate.core.config.section import Section

Root = TypeVar("Root", bound=Section)

_RIVAL_TARGET = {"target.speedup": "target.latency_ms", "target.latency_ms": "target.speedup"}
_FLAG_OF_KEY = {"model.id": "--model", "data.path": "--data"}
_IMPORT_PATH = re.compile(r"[\w.]+:\w+")


def make_recipe(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> Recipe:
    """Lay `overrides`, whose keys are dotted (`finetune.steps`), over `base` and validate the result."""
    values: dict[str, Any] = {"model": {}, "data": {}, "target": {}, **copy.deepcopy(dict(base))}
    for key, value in overrides.items():
        # A latency target given on top replaces the one underneath, whichever its kind.
        rival = _RIVAL_TARGET.get(key)
        if rival and value is not None and rival not in overrides:
            _assign(values, rival, None)
        _assign(values, key, value)
    return validate(Recipe, _without_secrets(values))


def _without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    """Recipes are stored, so what goes to the user's own code stays a reference to the environment until it is used.

    slimgate reads all other settings itself, and so their references are replaced now.
    """
    model = values["model"] if isinstance(values["model"], dict) else {}
    builder = str(expand(model.get("architecture") or model.get("id")))
    is_own_module = _IMPORT_PATH.fullmatch(builder) and not builder.startswith("torchvision:")

    def settle(key: str, value: Any) -> Any:
        if key == "data.args" or (key == "model.args" and is_own_module):
            return conceal(value, "args")
        if key == "model.args":
            return conceal(expand(value), "args")
        if isinstance(value, dict):
            return {name: settle(f"{key}.{name}".removeprefix("."), inner) for name, inner in value.items()}
        value = expand(value)
        return conceal(value, key) if isinstance(value, str) and "://" in value else value

    return settle("", values)


def validate(root: type[Root], values: Mapping[str, Any]) -> Root:
    try:
        return root.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for details in error.errors():
            key, problem = _explain(details, _known_keys(root, values))
            if problems.setdefault(key, problem) != problem and details["type"] == "literal_error":
                # A later branch of a union, which is mostly `auto`.
                problems[key] = problems[key].replace(" (got ", f", or {details['ctx']['expected']} (got ", 1)
        raise InputError("; ".join(problems.values())) from None


def recipe_keys(section: type[Section] = Recipe) -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        inner = field.annotation
        if isinstance(inner, type) and issubclass(inner, Section):
            keys += [f"{name}.{key}" for key in recipe_keys(inner)]
        else:
            keys.append(name)
    return keys


def _known_keys(root: type[Section], values: Mapping[str, Any]) -> list[str]:
    """Lists the keys, including those of each reporting set, whose name is the user's choice."""
    keys, sets = recipe_keys(root), values.get("reporting_sets")
    if "reporting_sets" in keys and isinstance(sets, Mapping):
        keys.remove("reporting_sets")
        keys += [f"reporting_sets.{name}.{key}" for name in sets for key in recipe_keys(ReportingSet)]
    return keys


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": inner for key, inner in flatten(value).items()}
        else:
            flat[name] = value
    return flat


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
        if not isinstance(values, dict):
            raise InputError(f"{key}: {section} holds a value, not a section of keys")
    values[name] = value


def _explain(error: ErrorDetails, known: list[str]) -> tuple[str, str]:
    """The key at fault, and what is wrong with it."""
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        sections = {name.rpartition(".")[0] for name in known}
        close = [name for name in known if name.endswith(f".{key}")]
        close = close or difflib.get_close_matches(key, [*known, *sections], n=1)
        return key, f"unknown key {key}" + (f" (did you mean {close[0]}?)" if close else "")
    if error["type"] == "missing":
        return key, f"{key} is required" + (f" (give {_FLAG_OF_KEY[key]})" if key in _FLAG_OF_KEY else "")
    # Each branch of a union reports under a longer path than the key itself.
    key = next((name for name in known if key.startswith(f"{name}.")), key)
    if error["type"] == "model_type":
        return key, f"{key} is a section of keys, not a value (got {error['input']!r})"
    if error["type"] == "value_error":
        return key, f"{key}: {error['ctx']['error']}".removeprefix(": ")
    return key, f"{key}: {error['msg'].lower()} (got {error['input']!r})"
