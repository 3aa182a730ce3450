"""A cross-encoder, which gives one score for a query and a passage."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import Entry, Reader
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.entry_readers import RerankedReader, by_sample
from slimgate.core.data.ranked_files import list_reranked
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.tasks.measured import Measure, Measured, signs
from slimgate.core.tasks.text import TEXT_KEYS, TrainedOnTexts, with_tokenizer

_CURVATURE = 0.25  # Of the KL between two sigmoids, where it is greatest.


class Reranking(Measured, TrainedOnTexts):
    """A prediction is (0, score), as that of any lone logit."""

    keys = (*TEXT_KEYS, "data.pair_column", "data.label_column")
    fewest, counted = "three queries", "queries with passages that differ in their relevance"
    feature_weight = 2.0

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        outputs = len(config.get("id2label", "01"))
        if outputs != 1 or not hugging_face.saved_as(config).endswith("ForSequenceClassification"):
            raise InputError(
                f"A reranker gives one score, and {repository} does not. Its model.task may be text-classification, "
                "or text-embedding if it reads the query and the passage apart."
            )
        return with_tokenizer(replace(listing, args=listing.args | {"num_labels": 1}), repository)

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_reranked(path, columns)

    def parts(self, sample: Sample) -> list[tuple[str, ...]]:
        return [(sample.texts[0], passage) for passage in sample.texts[1:]]

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return RerankedReader(split, device, spec.preprocessing)

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        """The KL itself would ignore the order among passages that are all unlikely."""
        return _CURVATURE / 2 * (student.float() - teacher.float())[:, -1].square().mean()

    def direction(self, predictions: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        return _CURVATURE**0.5 * signs(predictions, generator)

    def in_words(self, predictions: torch.Tensor, entry: Entry | None) -> str:
        return f"{predictions[0, -1]:.3g}"

    def measures(self, kept: list[Any], truth: list[Entry]) -> list[Measure]:
        from sklearn.metrics import average_precision_score, ndcg_score  # Every run imports every task.

        if not all(entry.sample.scores for entry in truth):
            return []
        predictions, known = np.stack(kept), np.array([entry.sample.scores[0] for entry in truth])
        # Any order is as good as another where all passages are relevant, or none.
        queries = [(known[x], predictions[x, -1]) for x in by_sample(truth) if 0 < (known[x] > 0).mean() < 1]
        return [
            Measure("MAP", np.array([average_precision_score(grades > 0, scores) for grades, scores in queries])),
            Measure("nDCG@10", np.array([ndcg_score([grades], [scores], k=10) for grades, scores in queries])),
        ]

    def likeness(self, kept: list[Any], teacher: list[Any], truth: list[Entry]) -> Measure:
        from scipy.stats import spearmanr

        given, wanted = np.stack(kept)[:, -1], np.stack(teacher)[:, -1]
        pairs = [(given[x], wanted[x]) for x in by_sample(truth) if np.ptp(wanted[x])]
        correlations = [spearmanr(ours, theirs).statistic if np.ptp(ours) else 0.0 for ours, theirs in pairs]
        return Measure("rank correlation", np.array(correlations))
