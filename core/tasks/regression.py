"""One number, or several, for each text or image."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.batch import Entry
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split, TrainingData
from slimgate.core.data.text_files import check_truths
from slimgate.core.data.value_columns import Numbers
from slimgate.core.feeding.feed import open_reader
from slimgate.core.feeding.inference import predict
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.source import TeacherSource
from slimgate.core.tasks.heads import own_labels, renewed, with_labels
from slimgate.core.tasks.images import IMAGE_KEYS, OnImages, with_processor
from slimgate.core.tasks.measured import EXPLAINED, Measure, Measured, measure_spread, signs
from slimgate.core.tasks.plugin import TeacherOptions
from slimgate.core.tasks.text import TEXT_KEYS, OnTexts, as_encoder

_KEYS = ("data.label_column", "model.labels", "finetune.label_loss")
_TRIED = 64  # Samples, which show the spread of the outputs where there are no labels.


class _Regression(Measured):
    """Losses are in units of each output's spread, so that a price trains as a rating does."""

    build: Callable[..., Any]
    columns = Numbers
    fewest, counted = "ten samples", "samples whose values differ"
    feature_weight = 2.0

    def learns_labels(self, data: TrainingData) -> bool:
        return data.train.has_truth

    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        model, architecture, preprocessing = self.build(source, options.size, options.seed)
        labels = own_labels(source, architecture)
        return Bundle(
            model.eval(), ModelSpec(architecture=architecture, preprocessing=preprocessing, labels=labels)
        ), False

    @torch.no_grad()
    def teacher_for(self, source: TeacherSource, data: TrainingData, options: TeacherOptions) -> tuple[Bundle, bool]:
        named, unnamed = source.labels, source.model_copy(update={"labels": None})
        teacher, _ = self.load_teacher(unnamed, options)
        model, spec = teacher.model, teacher.spec
        if data.train.has_truth:
            values = torch.from_numpy(_values(data.train.samples))
        elif options.train is True:
            raise InputError("train_teacher.enabled needs labels, but the data has none.")
        else:
            batches = open_reader(data.train, spec, torch.device("cpu")).batches(_TRIED)
            values = torch.cat([predict(model, x.inputs).values for x in batches])[:, -len(spec.labels) :]
        spread, outputs, architecture = list(map(measure_spread, values.T)), values.shape[1], spec.architecture
        fits = outputs == len(spec.labels) and source.is_trained and not source.headless
        if is_new := data.train.has_truth and not fits:
            if options.train is False or (options.train == "auto" and named and len(named) > outputs > 1):
                raise InputError(
                    f"The data has {outputs} numbers for each sample, and the model is not trained to give as many. "
                    "Name their columns as the model's labels, or set train_teacher.enabled=true."
                )
            log.info("The model is not trained to give %d numbers, so it gets a new head.", outputs)
            architecture = renewed(model, architecture, outputs, data.seed)
            for head in map(model.get_submodule, architecture.heads):
                head.get_parameter("weight").mul_(0.1 * min(spread))
                for bias in [x for name, x in head.named_parameters() if name == "bias"]:
                    bias.copy_(values.mean(0))
        labels = own_labels(source if not is_new or len(named or ()) == outputs else unnamed, architecture)
        spec = spec.model_copy(update={"architecture": architecture, "labels": labels, "spread": spread})
        return Bundle(model, spec), is_new or options.train is True

    def relabel(self, split: Split, spec: ModelSpec) -> tuple[Split, ModelSpec]:
        if split.has_truth and (count := _values(split.samples).shape[1]) != len(spec.labels):
            raise InputError(
                f"{split.root} has {count} numbers for each sample, and the model gives {len(spec.labels)}."
            )
        return super().relabel(split, spec)

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        spread = student.new_tensor(self.spec.spread, dtype=torch.float32)
        return ((student.float() - teacher.float())[:, -len(spread) :] / spread).square().mean() / 2

    def direction(self, predictions: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        return signs(predictions, generator) / predictions.new_tensor(self.spec.spread) / len(self.spec.spread) ** 0.5

    def label_loss(self, predictions: torch.Tensor, targets: Any, smoothing: float = 0.0) -> torch.Tensor:
        return self.divergence(
            predictions, torch.from_numpy(_values([entry.sample for entry in targets])).to(predictions.device), 1.0
        )

    def keep(self, predictions: torch.Tensor, teacher: torch.Tensor, truth: list[Entry]) -> np.ndarray:
        """A lone output comes with a zero before it."""
        return predictions[:, -len(self.spec.labels) :].numpy()

    def in_words(self, predictions: torch.Tensor, entry: Entry | None) -> str:
        return ", ".join(f"{value:.4g}" for value in predictions[0, -len(self.spec.labels) :].tolist())

    def measures(self, kept: list[Any], truth: list[Entry]) -> list[Measure]:
        from sklearn.metrics import root_mean_squared_error  # Every run imports every task.

        if not all(entry.sample.scores for entry in truth):
            return []
        pairs = np.stack([np.stack(kept), _values([entry.sample for entry in truth])], 1)
        error = Measure("RMSE", pairs, lambda x: root_mean_squared_error(x[:, 1], x[:, 0]), factor=1)
        return [Measure("Pearson", pairs, _pearson), error]

    def likeness(self, kept: list[Any], teacher: list[Any], truth: list[Entry]) -> Measure:
        return Measure(EXPLAINED, 1 - (((np.stack(kept) - np.stack(teacher)) / self.spec.spread) ** 2).mean(1))

    def chance(self, truth: list[Entry]) -> float:
        return 0


class TextRegression(_Regression, OnTexts):
    keys = (*_KEYS, *TEXT_KEYS, "data.pair_column")

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        return as_encoder(with_labels(listing, config), repository, config)

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return _checked(path, super().list_splits(path, columns))


class ImageRegression(_Regression, OnImages):
    keys = (*_KEYS, *IMAGE_KEYS)

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        return with_processor(with_labels(listing, config), repository)

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        """A folder is no number."""
        return _checked(path, [[x._replace(label=None) for x in split] for split in super().list_splits(path, columns)])


def _checked(root: Path, splits: list[list[Sample]]) -> list[list[Sample]]:
    _values([sample for split in splits for sample in split if sample.scores])
    return check_truths(root, splits, "values")


def _values(samples: list[Sample]) -> np.ndarray:
    if odd := next((x for x in samples if len(x.scores) != len(samples[0].scores)), None):
        raise InputError(f"{odd.name} has {len(odd.scores)} numbers, and {samples[0].name} {len(samples[0].scores)}.")
    return np.array([sample.scores for sample in samples])


def _pearson(pairs: np.ndarray) -> float:
    """The mean over the outputs."""
    from scipy.stats import pearsonr

    columns = zip(pairs[:, 0].T, pairs[:, 1].T, strict=True)
    return float(np.mean([pearsonr(x, y).statistic if np.ptp(x) and np.ptp(y) else 0.0 for x, y in columns]))
