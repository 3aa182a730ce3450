"""Warn of keys that another setting leaves with nothing to do.

They are not refused, since a flag or a sweep may switch a stage off for one run of a recipe that needs them otherwise.
"""

from collections.abc import Callable, Iterator

from slimgate.core.base.progress import log
from slimgate.core.config.recipe import Recipe
from slimgate.core.config.settings import flatten


def warn_of_unused_keys(recipe: Recipe, has_batchnorm: Callable[[], bool]) -> None:
    switched_off = list(_switched_off(recipe, has_batchnorm))
    for key in flatten(recipe.model_dump(exclude_defaults=True)):
        for prefix, reason in switched_off:
            is_the_switch = key in reason
            if key.startswith(prefix) and not is_the_switch:
                log.warning(f"{key} has no effect {reason}.")
                break


def _switched_off(recipe: Recipe, has_batchnorm: Callable[[], bool]) -> Iterator[tuple[str, str]]:
    """Yields how the unused keys start, and the reason."""
    finetune = recipe.finetune
    if recipe.precision == "fp32" or len(recipe.workload.precisions) == 1:
        yield "quantize.", "in fp32"
    if finetune.features == 0:
        yield "finetune.feature_loss", "while finetune.features is 0"
    if finetune.batchnorm != "frozen" and not has_batchnorm():
        yield "finetune.batchnorm", "on a model with no BatchNorm"
    # These two options train with the fine-tune's settings.
    if finetune.steps == 0 and not (finetune.epochs or recipe.qat.enabled or recipe.masked.enabled):
        yield "finetune.", "while finetune.steps is 0"
    if recipe.search.steps == 0 and not recipe.search.epochs:
        yield "search.", "while search.steps is 0"
    if recipe.promotion.mode == "off":
        yield "promotion.search", "while promotion.mode is off"
    if recipe.refit.rounds == 0:
        yield "refit.", "while refit.rounds is 0"
    if recipe.train_teacher.enabled is False:
        yield "train_teacher.", "while train_teacher.enabled is false"
    if recipe.importance.method == "magnitude":
        yield "importance.samples", "on the method magnitude"
    if not recipe.probes.enabled:
        for name in ("every", "pairs", "attempts"):
            yield f"probes.{name}", "while probes.enabled is false"
