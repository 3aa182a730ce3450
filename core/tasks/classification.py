"""Load the teacher, with its own preprocessing and a head that fits the data."""

from slimgate.core.base.errors import InputError
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.architecture import renew_head, select_outputs
from slimgate.core.tasks.image_classification import build_image_teacher
from slimgate.core.models.labels import Vocabulary, check_distinct
from slimgate.core.models.source import TeacherSource
from slimgate.core.tasks.text import build_text_teacher
from slimgate.core.base.progress import log

_TRAINING_HINT = "set train_teacher.enabled=true to train the model on these classes"


def load_teacher(
    source: TeacherSource,
    classes: list[str],
    *,
    input_size: int | None,
    keep_all_classes: bool,
    train: bool | str,
    seed: int,
) -> tuple[Bundle, bool]:
    """The teacher, and whether it has to be trained before it can teach."""
    task, pretrained = source.architecture.task, source.weights is not None
    build = build_image_teacher if task == "image-classification" else build_text_teacher
    model, architecture, preprocessing = build(source, input_size, seed)
    if task == "text-generation":
        spec = ModelSpec(architecture=architecture, preprocessing=preprocessing, labels=[])
        return Bundle(model.eval(), spec), train is True or (train == "auto" and not pretrained)

    heads = [model.get_submodule(name) for name in architecture.heads]
    given = source.labels
    if architecture.has_one_logit and pretrained and not source.headless:
        given = _name_both_sides(source, classes, train)
    vocabulary = Vocabulary.of(given, len(heads[0].get_parameter("weight")), pretrained, task)
    labels = [names[0] for names in vocabulary.names]
    matched = vocabulary.match(classes) if pretrained and not source.headless else {}
    if train is True and not classes:
        raise InputError("train_teacher.enabled needs labels, but the data has none.")
    if len(classes) == 1 and not (keep_all_classes and matched):
        raise InputError(
            f"The data has one class, {classes[0]}. If it has no labels, give that folder itself, or drop the column."
        )

    if len(classes) == 1:
        log.warning("The data has one class, %s, so its accuracy shows no damage to any other.", classes[0])

    needs_new_head = len(matched) < len(classes)
    if needs_new_head:
        if train is not True:
            _check_training_is_meant(source, classes, matched, len(labels), train)
        log.info("The model does not know these %d classes, so it gets a new head.", len(classes))
        for head in heads:
            renew_head(head, len(classes), seed)
        labels = classes
    elif classes:
        check_distinct(matched)
        for name, output in matched.items():
            labels[output] = name
        if len(classes) < len(labels) and not keep_all_classes:
            log.info(
                "The data has %d of the model's %d classes: the head is narrowed to them "
                "(model.keep_all_classes=true keeps all).",
                len(classes),
                len(labels),
            )
            outputs = sorted(matched.values())
            for head in heads:
                select_outputs(head, outputs)
            labels = [labels[output] for output in outputs]

    widths = dict.fromkeys(architecture.heads, len(heads[0].get_parameter("weight")))
    architecture = architecture.model_copy(update={"heads": widths})
    spec = ModelSpec(architecture=architecture, preprocessing=preprocessing, labels=labels)
    return Bundle(model.eval(), spec), needs_new_head or train is True


def _name_both_sides(source: TeacherSource, classes: list[str], train: bool | str) -> list[str] | None:
    """A lone logit may lack the name of one class or both, which two-class data then gives."""
    given = source.labels or []
    if len(given) > 1:
        return given
    if source.architecture.library == "transformers" and len(classes) < 2:
        raise InputError(
            f"{source.origin.id} has one output, which may be a score, as a reranker's or a regressor's is. "
            "If it is a classifier's logit, name both classes in model.labels, the positive one last."
        )
    known = Vocabulary.of(source.labels, 1, True, source.architecture.task).match(classes)
    named = [name for name in known if given and known[name] == 1]
    if len(classes) != 2 or len(known) == 2 or not (named or (not given and train is not True)):
        return source.labels
    # With two classes, the check of the teacher catches a wrong guess.
    sides = sorted(classes, key=lambda name: (name in named, name))
    log.info("The model's one logit is read as %s when it is positive, and else as %s.", *sides[::-1])
    return sides


def _check_training_is_meant(
    source: TeacherSource, classes: list[str], matched: dict[str, int], outputs: int, train: bool | str
) -> None:
    """Training replaces the head, so it does not start on what looks like a slip in the names."""
    unknown = [name for name in classes if name not in matched]
    listed = ", ".join(unknown[:5]) + (f" and {len(unknown) - 5} more" if len(unknown) > 5 else "")
    if source.weights is not None and not source.headless and source.labels is None and outputs == len(classes):
        raise InputError(
            f"The checkpoint does not name its {outputs} outputs, and the order of the classes is no safe guess. "
            f"List them in model.labels, or {_TRAINING_HINT}."
        )
    if train is False or 2 * len(matched) > len(classes):
        raise InputError(f"No single output of the model is named {listed}. Rename them, or {_TRAINING_HINT}.")
