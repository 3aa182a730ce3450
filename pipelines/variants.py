"""The recipes of a sweep."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.base.secrets import conceal
from slimgate.core.config.recipe import Recipe
from slimgate.pipelines.recipes import load_recipe

_MOST_VARIANTS = 1000
_IN_EVERY_RUN_NAME = ("target.", "precision", "model.id")


@dataclass(frozen=True)
class Variant:
    number: int
    values: dict[str, Any]  # These are the values that differ between the variants.
    recipe: Recipe

    def __str__(self) -> str:
        return _spell(self.values)

    @property
    def folder(self) -> str:
        return f"{self.number}-" + re.sub(r"[^\w.]+", "-", str(self)).strip("-")[:80]

    @property
    def remark(self) -> str:
        return _spell({key: value for key, value in self.values.items() if not key.startswith(_IN_EVERY_RUN_NAME)})


def list_variants(source: str | None, fixed: Mapping[str, Any], axes: Mapping[str, list[Any]]) -> list[Variant]:
    """Every combination, each validated before any runs."""
    if all(len(values) < 2 for values in axes.values()):
        raise InputError("Give several values to sweep over: --speedup 1.5,2,3 or --over KEY=A,B.")
    for key in [*fixed, *axes]:
        if key.partition(".")[0] == "promotion":
            raise InputError(f"{key} has no effect, as a sweep promotes nothing. Use `slimgate promote` afterwards.")
    for key, values in axes.items():
        if key in fixed or not values or len(set(map(repr, values))) < len(values):
            raise InputError(f"{key} needs one list of values, with none twice.")
    if len(axes.get("tracking.experiment", ())) > 1:
        raise InputError("The runs of a sweep share one tracking.experiment.")
    if (count := math.prod(map(len, axes.values()))) > _MOST_VARIANTS:
        raise InputError(f"That makes {count:,} runs, and a sweep takes {_MOST_VARIANTS:,} at most.")

    variants = []
    for number, combination in enumerate(itertools.product(*axes.values()), start=1):
        chosen = dict(zip(axes, combination, strict=True))
        recipe = load_recipe(source, {**fixed, **chosen, "promotion.mode": "off"})
        # These go into the names of runs and folders.
        differing = {key: _without_secrets(key, value) for key, value in chosen.items() if len(axes[key]) > 1}
        variants.append(Variant(number, differing, recipe))
    return variants


def _without_secrets(key: str, value: Any) -> Any:
    """Any part of the key may say that the value is a secret, as in `data.args.credentials.user`."""
    names = key.split(".")
    for name in reversed(names):
        value = {name: value}
    value = conceal(value, "")
    for name in names:
        value = value[name]
    return value


def _spell(values: Mapping[str, Any]) -> str:
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    return " ".join(f"{key.removeprefix('target.')}={text}" for key, text in texts.items())
