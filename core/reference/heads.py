"""Heads that the run has narrowed or renewed, and the answers that are read from a head."""

from typing import Any

import numpy as np
import torch
from torch import nn

from slimgate.core.models.labels import LabelNames
from slimgate.core.reference.comparison import Subject
from slimgate.core.reference.differences import Difference, compare_answers, compare_values
from slimgate.core.serving.served import Answer
from slimgate.core.tasks.classification import Classification

_UNDECIDED = 0.5  # The probability above which one of several labels is given.


def fit_heads(subject: Subject, model: nn.Module, own_names: list[str] | None = None) -> None:
    """Makes the library's model give the teacher's outputs, in the order of the teacher's labels.

    `own_names` are the library's names for its outputs. A new head has no counterpart there, so the library's features
    go through slimgate's.
    """
    architecture = subject.teacher.spec.architecture
    for name in architecture.heads:
        ours = subject.teacher.model.get_submodule(name)
        theirs = model.get_submodule(name.removeprefix("model.") if architecture.library == "transformers" else name)
        if subject.untaught:
            theirs.register_forward_hook(lambda _, features, __, head=ours: head(*features))
        else:
            theirs.register_forward_hook(lambda head, _, output: _kept_outputs(subject, head, output, own_names))


def _kept_outputs(subject: Subject, head: nn.Module, output: torch.Tensor, own_names: list[str] | None) -> torch.Tensor:
    axis = 1 if isinstance(head, nn.Conv2d) else -1
    source, spec, count = subject.source, subject.teacher.spec, output.shape[axis]
    if count == 1:
        return output
    # The recipe's names come first. The source has none where the library has made them up, or they are ImageNet's.
    names = source.labels if source.origin.labels or not (source.labels and own_names) else own_names
    if isinstance(task := spec.task, Classification):
        vocabulary = task.vocabulary(names, count, trained=True)
    else:
        vocabulary = LabelNames.of(names, count)
    outputs = vocabulary.match(spec.labels)
    if unknown := [label for label in spec.labels if label not in outputs]:
        raise Difference("answers", f"slimgate has the label {unknown[0]!r}, which names no output of the library")
    return output.index_select(axis, torch.tensor([outputs[label] for label in spec.labels]))


def fit_transformers_heads(subject: Subject, model: Any) -> None:
    """Its pipelines then name each output by its number, since two of ImageNet's classes share a name."""
    config = model.config
    fit_heads(subject, model, [config.id2label[output] for output in sorted(config.id2label)])
    count = next(iter(subject.teacher.spec.architecture.heads.values()))
    config.id2label = {output: str(output) for output in range(count)}


def function_for(subject: Subject) -> str:
    """What turns the outputs into the answer's numbers, under the name that transformers gives it."""
    architecture = subject.teacher.spec.architecture
    if architecture.task.endswith("regression"):
        return "none"
    return "sigmoid" if architecture.task.endswith("multi-label") or architecture.has_one_logit else "softmax"


def pipeline_scores(subject: Subject, pipeline: Any, sample: Any, **options: Any) -> np.ndarray:
    """The score of each output. The pipeline chooses its own function, where the saved files have named the task."""
    if subject.source.origin.task or subject.source.adapter or subject.untaught:
        options["function_to_apply"] = function_for(subject)
    (entries,) = pipeline([sample], top_k=pipeline.model.config.num_labels, **options)
    return np.array([entry["score"] for entry in sorted(entries, key=lambda entry: int(entry["label"]))])


def plain_scores(subject: Subject, logits: torch.Tensor) -> np.ndarray:
    """Turns logits into scores, for the libraries that leave this last step to their users."""
    row = logits.reshape(-1)
    return {"none": row, "sigmoid": row.sigmoid(), "softmax": row.softmax(0)}[function_for(subject)].numpy()


def least_scale(subject: Subject) -> float:
    """A regressor's output may be near zero for one sample, and its rounding is still that of the usual ones."""
    return max([1.0, *subject.teacher.spec.spread])


def compare_scores(subject: Subject, answer: Answer, scores: np.ndarray, allowed: float) -> None:
    """`scores` are the library's, one for each output. `allowed` is the error that an output may have."""
    labels = subject.teacher.spec.labels
    if len(scores) == 1 and len(labels) == 2:  # A lone logit is that of the second class.
        scores = np.array([1 - scores[0], scores[0]])
    expected = dict(zip(labels, scores.tolist(), strict=True))
    served = answer["values"] if "values" in answer else answer["probabilities"]
    for label, value in served.items():
        compare_values(value, expected[label], allowed, f"the score of {label}")

    if "label" in answer and expected[answer["label"]] < scores.max() - allowed:
        compare_answers(answer["label"], labels[scores.argmax()], "the label")
    if "labels" in answer:
        decided = [label for label in labels if abs(expected[label] - _UNDECIDED) > allowed]
        given = [label for label in decided if label in answer["labels"]]
        compare_answers(given, [label for label in decided if expected[label] > _UNDECIDED], "the set of labels")
