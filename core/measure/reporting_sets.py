"""The further data that a recipe has its shipped file scored on, each set with its own limit."""

from typing import NamedTuple

import torch

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import DataConfig, Recipe
from slimgate.core.data.copies import seen_in, without_seen
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.data.sources import index_for_scoring
from slimgate.core.feeding.feed import open_reader
from slimgate.core.models.bundle import Bundle, ModelSpec

_SHARED_KEYS = {"ignore_value", "max_damaged", "max_rows", "report_samples", "report_windows", "workers"}


class NamedSplit(NamedTuple):
    name: str
    split: Split
    max_drop: float | None


class ReportingSets(Record):
    sets: list[NamedSplit]

    @property
    def digest(self) -> str:
        return hash_parts(f"{name} {split.digest} {max_drop}" for name, split, max_drop in self.sets)


def read_reporting_sets(teacher: Bundle, data: TrainingData, recipe: Recipe) -> ReportingSets:
    """They are read before the training, so that a mistake in one costs no run."""
    sets, spec, seen = [], teacher.spec, seen_in([data.train, data.holdout])
    for name, given in recipe.reporting_sets.items():
        config = DataConfig(**recipe.data.model_dump(include=_SHARED_KEYS), **given.model_dump(exclude={"max_drop"}))
        try:
            split = without_seen(index_for_scoring(config, spec.task, spec.labels), seen)
            if not split.samples:
                raise InputError("This run trains on all of its samples, so none is left to score.")
            open_reader(*labelled_for(spec, split), torch.device("cpu")).check()
        except InputError as error:
            raise InputError(f"reporting_sets.{name}: {error}") from error
        sets.append(NamedSplit(name, split, given.max_drop))
    return ReportingSets(sets=sets)


def labelled_for(spec: ModelSpec, split: Split) -> tuple[Split, ModelSpec]:
    """Other data may spell its labels otherwise. Without any, the teacher is the judge."""
    return spec.task.relabel(split, spec) if spec.task.has_truth(split) else (split, spec)
