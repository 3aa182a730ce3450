"""What the tasks share that choose one class for each sample."""

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.mirror import fresh_path
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.batch import Batch, Entry
from slimgate.core.data.dataset import Split
from slimgate.core.data.ranked_files import first_table
from slimgate.core.feeding.feed import Feed
from slimgate.core.models.architecture import Architecture, renew_head, select_outputs
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.labels import LabelNames, check_distinct
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.source import TeacherSource
from slimgate.core.serving.whole_samples import class_names
from slimgate.core.tasks import teacher_checks
from slimgate.core.tasks.choice import Choice
from slimgate.core.tasks.head_kinds import kind_of_labels
from slimgate.core.tasks.heads import check_training_is_meant, with_labels
from slimgate.core.tasks.plugin import Predictor, TeacherOptions


class Classification(Choice):
    keys: tuple[str, ...] = (*Choice.keys, "data.label_column", "model.labels", "model.keep_all_classes", "qat.steps")

    @abstractmethod
    def build(self, source: TeacherSource, size: int | None, seed: int) -> tuple[nn.Module, Architecture, Any]:
        """The model with its weights and its own head, and its preprocessing."""

    @abstractmethod
    def vocabulary(self, labels: list[str] | None, outputs: int, trained: bool) -> LabelNames: ...

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        if problem := hugging_face.problem(config):
            raise InputError(
                f"{repository} is for {problem}, and a classifier chooses one class. "
                f"Its model.task is {self.variants[problem]}."
            )
        return with_labels(listing, config)

    def better_for(self, source: TeacherSource, config: DataConfig) -> str | None:
        """An adapter does not say what its head is for, and neither does a model that was trained with its own loss."""
        args = source.architecture.args
        is_open = source.adapter or (source.is_trained and not source.headless and not args.get("problem_type"))
        if source.architecture.library != "transformers" or not is_open:
            return None
        try:
            table = first_table(fresh_path(config.path), config)
        except (InputError, OSError):  # Such as folders of images. Reading the data names any real fault.
            table = None
        outputs = args.get("num_labels", 2)
        assert isinstance(outputs, int)
        kind = kind_of_labels(table, config.label_column, outputs, source.labels) if table else None
        return self.variants[kind] if kind else None

    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        """Loads the teacher with a head that fits the data."""
        (model, architecture, preprocessing), pretrained = (
            self.build(source, options.size, options.seed),
            source.is_trained,
        )
        heads = [model.get_submodule(name) for name in architecture.heads]
        given = source.labels
        if architecture.has_one_logit and pretrained and not source.headless:
            given = self._name_both_sides(source, options.classes, options.train)
        vocabulary = self.vocabulary(given, len(heads[0].get_parameter("weight")), pretrained)
        labels = [names[0] for names in vocabulary.names]
        matched = vocabulary.match(options.classes) if pretrained and not source.headless else {}
        if options.train is True and not options.classes:
            raise InputError("train_teacher.enabled needs labels, but the data has none.")
        if len(options.classes) == 1 and not (options.keep_all_classes and matched):
            raise InputError(
                f"The data has one class, {options.classes[0]}. "
                "If it has no labels, give that folder itself, or drop the column."
            )

        if len(options.classes) == 1:
            log.warning("The data has one class, %s, so its accuracy shows no damage to any other.", options.classes[0])

        needs_new_head = len(matched) < len(options.classes)
        if needs_new_head:
            if options.train is not True:
                check_training_is_meant(source, options.classes, matched, len(labels), options.train)
            log.info("The model does not know these %d classes, so it gets a new head.", len(options.classes))
            for head in heads:
                renew_head(head, len(options.classes), options.seed)
            labels = options.classes
        elif options.classes:
            check_distinct(matched)
            for name, output in matched.items():
                labels[output] = name
            if len(options.classes) < len(labels) and not options.keep_all_classes:
                log.info(
                    "The data has %d of the model's %d classes: the head is narrowed to them "
                    "(model.keep_all_classes=true keeps all).",
                    len(options.classes),
                    len(labels),
                )
                outputs = sorted(matched.values())
                for head in heads:
                    select_outputs(head, outputs)
                labels = [labels[output] for output in outputs]

        widths = dict.fromkeys(architecture.heads, len(heads[0].get_parameter("weight")))
        architecture = architecture.model_copy(update={"heads": widths})
        spec = ModelSpec(architecture=architecture, preprocessing=preprocessing, labels=labels)
        return Bundle(model.eval(), spec), needs_new_head or options.train is True

    def _name_both_sides(self, source: TeacherSource, classes: list[str], train: bool | str) -> list[str] | None:
        """A lone logit may lack the name of one class or both, which two-class data then gives."""
        given = source.labels or []
        if len(given) > 1:
            return given
        if source.architecture.library == "transformers" and len(classes) < 2:
            raise InputError(
                f"{source.origin.id} has one output, which may be a score, as a reranker's or a regressor's is. "
                "For those, set model.task to reranking, text-regression or image-regression. "
                "If it is a classifier's logit, name both classes in model.labels, the positive one last."
            )
        known = self.vocabulary(source.labels, 1, True).match(classes)
        named = [name for name in known if given and known[name] == 1]
        if len(classes) != 2 or len(known) == 2 or not (named or (not given and train is not True)):
            return source.labels
        # With two classes, the check of the teacher catches a wrong guess.
        sides = sorted(classes, key=lambda name: (name in named, name))
        log.info("The model's one logit is read as %s when it is positive, and else as %s.", *sides[::-1])
        return sides

    def in_words(self, predictions: torch.Tensor, entry: Entry | None) -> str:
        chance, output = predictions[0].softmax(0).max(0)
        return f"{self.class_title(class_names(self.spec.labels)[output])}, {chance:.0%}"

    def check_teacher(self, teacher: Bundle, feed: Feed, trained_here: bool) -> None:
        teacher_checks.check_teacher(teacher, feed, trained_here)

    def relabel(self, split: Split, spec: ModelSpec) -> tuple[Split, ModelSpec]:
        spec = spec.model_copy(update={"labels": class_names(spec.labels)})
        classes = sorted({sample.label for sample in split.samples if sample.label is not None})
        if not classes:
            raise InputError(f"{split.root} has no labels, and a bundle has no teacher to agree with.")
        outputs = self.vocabulary(spec.labels, len(spec.labels), True).match(classes)
        if unknown := [name for name in classes if name not in outputs]:
            raise InputError(
                f"The model has no output for {', '.join(unknown[:10])}. It knows {', '.join(spec.labels[:10])}."
            )
        samples = [sample._replace(label=spec.labels[outputs[str(sample.label)]]) for sample in split.samples]
        return split.model_copy(update={"samples": samples}), spec

    def contest(
        self, old: Predictor, new: Predictor, teacher: Predictor | None, batches: Iterable[Batch]
    ) -> tuple[str, float, float]:
        def extra_hits(batch: Any) -> np.ndarray:
            right = teacher(batch.inputs).argmax(1) if teacher else batch.targets
            before, after = (model(batch.inputs).argmax(1).eq(right) for model in (old, new))
            return (after.int() - before.int()).numpy()

        return "agreement" if teacher else "top-1", *accuracy_gain(np.concatenate(list(map(extra_hits, batches))))


def accuracy_gain(extra_hits: np.ndarray) -> tuple[float, float]:
    """Points, and an exact sign test on the samples that only one of the two gets right."""
    from scipy import stats

    won, decided = (extra_hits > 0).sum(), (extra_hits != 0).sum()
    return 100 * float(extra_hits.mean()), float(stats.binom.sf(won - 1, decided, 0.5))
