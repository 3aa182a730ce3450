"""Settle how a teacher takes photos, from its library's settings, the recipe, and the sizes that it runs on."""

import math
from collections.abc import Callable
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.data.photo_rules import PhotoRules
from slimgate.core.models.source import TeacherSource
from slimgate.core.tasks.images import FOR_RANDOM_WEIGHTS

# This is counted in short sides, and holds where the library sets no limit. A strip would otherwise take gigabytes.
_LONGEST = 4
_OF_GEOMETRY = ("height", "width", "longest_side", "rounding", "multiple", "padding")


def choose_rules(
    source: TeacherSource,
    settings: dict[str, Any],
    usual: dict[str, Any],
    size: int | None,
    photo: tuple[int, int],
    find_multiple: Callable[[int, int], int | None],
) -> tuple[PhotoRules, int | None]:
    """`photo` is the size of a typical one. Also gives the multiple of the sides on which the model runs, if any."""
    settings = ({} if source.is_trained else FOR_RANDOM_WEIGHTS) | settings
    if source.origin.resize and source.origin.resize != settings.get("resize"):
        settings = {key: x for key, x in settings.items() if key not in _OF_GEOMETRY} | {"resize": source.origin.resize}
    if "resize" not in settings and source.architecture.library == "transformers":
        raise InputError(f"slimgate cannot follow how {source.origin.id} resizes photos. Choose a way in model.resize.")
    settings = usual | settings
    own_size = settings.get("image_size") or (None if settings["resize"] == "letterbox" else min(photo))
    needed = {
        "model.mean": settings.get("mean"),
        "model.std": settings.get("std"),
        "workload.image_size": size or own_size,
    }
    if missing := [key for key, value in needed.items() if value is None]:
        raise InputError(f"{source.origin.id} does not say how it takes photos. Set {', '.join(missing)}.")

    size = size or own_size
    assert size is not None
    multiple, factor = find_multiple(len(settings["mean"]), size), size / (own_size or size)
    if settings["resize"] == "short-side":
        if multiple is None:
            raise InputError(f"{source.origin.id} takes only one size of photo. Set model.resize=stretch or letterbox.")
        longest = round(factor * settings["longest_side"]) if "longest_side" in settings else _LONGEST * size
        own_multiple = settings.get("multiple", 1)
        # Where the library's own sizes would not fit the model, the photos are padded.
        settings |= {"padding": 0.0, "multiple": multiple} if own_multiple % multiple else {}
        rules = PhotoRules.model_validate(
            settings | {"image_size": size, "longest_side": longest, "height": 0, "width": 0}
        )
        width, height = rules.place(photo).canvas
        return rules.model_copy(update={"height": height, "width": width}), max(multiple, own_multiple)

    if "height" in settings:
        width, height = (round(factor * settings[side]) for side in ("width", "height"))
    elif settings["resize"] == "letterbox" or multiple is None or "image_size" in settings:
        width = height = size
    else:
        width, height = (multiple * math.ceil(size * side / min(photo) / multiple) for side in photo)
    frame = {"image_size": min(width, height), "height": height, "width": width}
    return PhotoRules.model_validate(settings | frame), multiple
