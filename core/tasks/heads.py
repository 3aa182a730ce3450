"""The names of a head's outputs, and a new head for data that has others."""

import functools
from dataclasses import replace
from typing import Any

from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.models.architecture import Architecture, renew_head
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.labels import LabelNames, check_distinct
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.source import TeacherSource
from slimgate.core.tasks.plugin import TeacherOptions

_TRAINING_HINT = "set train_teacher.enabled=true to train the model on these classes"


def with_labels(listing: Listing, config: dict[str, Any]) -> Listing:
    """Those of a saved model of transformers, unless the library has made them up."""
    named = {int(output): label for output, label in config.get("id2label", {}).items()}
    labels = [named[output] for output in sorted(named)]
    args = listing.args | ({"num_labels": len(labels)} if labels else {})
    return replace(listing, args=args, labels=None if all(x.startswith("LABEL_") for x in labels) else labels)


def own_labels(source: TeacherSource, architecture: Architecture) -> list[str]:
    outputs = next(iter(architecture.heads.values()))
    labels = source.labels or list(map(str, range(outputs)))
    if not len(labels) == len(set(labels)) == outputs:
        raise InputError(f"The model has {outputs} outputs, but {len(set(labels))} distinct labels.")
    return labels


def with_head_for(
    built: tuple[nn.Module, Architecture, Any], source: TeacherSource, options: TeacherOptions
) -> tuple[Bundle, bool]:
    """Keeps a head whole if it knows all the classes of the data. Also says whether the model must be trained."""
    model, architecture, preprocessing = built
    classes, train = options.classes, options.train
    has_head, names = source.is_trained and not source.headless, tuple(source.origin.labels or ())
    names_own_head = has_head and len(names) in architecture.heads.values()
    # The recipe may name the outputs of a new head, for data that has only their numbers.
    if classes and not names_own_head and len(_vocabulary(names).match(classes)) == len(classes):
        source, classes, has_head = source.model_copy(update={"labels": None, "headless": True}), [*names], False
    labels = own_labels(source, architecture)
    matched = _vocabulary(tuple(labels)).match(classes) if has_head else {}
    if train is True and not classes:
        raise InputError("train_teacher.enabled needs labels, but the data has none.")
    if is_new := len(matched) < len(classes):
        if train is not True:
            check_training_is_meant(source, classes, matched, len(labels), train)
        log.info("The model does not know these %d classes, so it gets a new head.", len(classes))
        architecture, labels = renewed(model, architecture, len(classes), options.seed), classes
    else:
        check_distinct(matched)
    spec = ModelSpec(architecture=architecture, preprocessing=preprocessing, labels=labels)
    return Bundle(model.eval(), spec), is_new or train is True


def renewed(model: nn.Module, architecture: Architecture, outputs: int, seed: int) -> Architecture:
    for name in architecture.heads:
        renew_head(model.get_submodule(name), outputs, seed)
    return architecture.model_copy(update={"heads": dict.fromkeys(architecture.heads, outputs)})


@functools.lru_cache(maxsize=4096)
def output_of(labels: tuple[str, ...], name: str) -> int | None:
    return _vocabulary(labels).match([name]).get(name)


def _vocabulary(labels: tuple[str, ...]) -> LabelNames:
    return LabelNames([[label] for label in labels]).with_numbers()


def check_training_is_meant(
    source: TeacherSource, classes: list[str], matched: dict[str, int], outputs: int, train: bool | str
) -> None:
    """Training replaces the head, so it does not start on what looks like a slip in the names."""
    unknown = [name for name in classes if name not in matched]
    listed = ", ".join(unknown[:5]) + (f" and {len(unknown) - 5} more" if len(unknown) > 5 else "")
    if source.is_trained and not source.headless and source.labels is None and outputs == len(classes):
        raise InputError(
            f"The checkpoint does not name its {outputs} outputs, and the order of the classes is no safe guess. "
            f"List them in model.labels, or {_TRAINING_HINT}."
        )
    if train is False or 2 * len(matched) > len(classes):
        raise InputError(f"No single output of the model is named {listed}. Rename them, or {_TRAINING_HINT}.")
