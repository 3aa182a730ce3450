"""A cross-encoder, which gives one score for a query and a passage."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import Reader
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.ranked_files import list_reranked
from slimgate.core.data.ranked_reader import RankedReader, Truth
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.tasks.ranking import Measure, Ranking
from slimgate.core.tasks.text import Encoder, with_tokenizer

_CURVATURE = 0.25  # Of the KL between two sigmoids, where it is greatest.


class Reranking(Ranking):
    """A row is (0, score), as that of any lone logit."""

    auto_class, wrapper, heads = "AutoModelForSequenceClassification", Encoder, 1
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

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return RankedReader(split, device, spec.preprocessing, prompts=None)

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        """The KL itself would ignore the order among passages that are all unlikely."""
        return _CURVATURE / 2 * (student.float() - teacher.float())[:, -1].square().mean()

    def direction(self, rows: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        return _CURVATURE**0.5 * torch.empty_like(rows).bernoulli_(generator=generator).mul_(2).sub_(1)

    def measures(self, rows: np.ndarray, truth: Truth) -> list[Measure]:
        from sklearn.metrics import average_precision_score, ndcg_score  # Every run imports every task.

        if np.isnan(truth.scores).all():
            return []
        # Any order is as good as another where all passages are relevant, or none.
        queries = [(truth.scores[x], rows[x, -1]) for x in truth.groups() if 0 < (truth.scores[x] > 0).mean() < 1]
        return [
            Measure("MAP", np.array([average_precision_score(grades > 0, scores) for grades, scores in queries])),
            Measure("nDCG@10", np.array([ndcg_score([grades], [scores], k=10) for grades, scores in queries])),
        ]

    def likeness(self, rows: np.ndarray, teacher: np.ndarray, truth: Truth) -> Measure:
        from scipy.stats import spearmanr

        pairs = [(rows[x, -1], teacher[x, -1]) for x in truth.groups() if np.ptp(teacher[x, -1])]
        correlations = [spearmanr(ours, theirs).statistic if np.ptp(ours) else 0.0 for ours, theirs in pairs]
        return Measure("rank correlation", np.array(correlations))
