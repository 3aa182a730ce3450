"""One vector for each text, pooled and normalised as sentence-transformers does."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import Reader
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.ranked_files import list_embedded
from slimgate.core.data.ranked_reader import RankedReader, Truth
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.sentence_transformers import read_embedder
from slimgate.core.tasks.ranking import Measure, Ranking
from slimgate.core.tasks.text import Encoder, with_tokenizer

_NEIGHBOURS = 10
_MOST_ASKING = 2000  # Texts whose neighbours are compared.
_QUERIES_AT_ONCE = 64


class Embedder(Encoder):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        model.pooler = None  # BERT's own, which sentence-transformers never reads.

    def finish(self, output: Any, mask: torch.Tensor) -> torch.Tensor:
        states, settings = output.last_hidden_state, self.model.config.embedding
        weights = mask[..., None].to(states.dtype)
        if settings["pooling"] == "cls":
            pooled = states[:, 0]
        elif settings["pooling"] == "max":
            pooled = (states - 1e4 * (1 - weights)).amax(1)
        else:
            count = weights.sum(1, keepdim=True)
            pooled = (states * (weights / (count if settings["pooling"] == "mean" else count.sqrt()))).sum(1)
        return functional.normalize(pooled, dim=1) if settings["normalize"] else pooled


class TextEmbedding(Ranking):
    auto_class, wrapper, heads, output = "AutoModel", Embedder, 0, "embeddings"
    fewest, counted = "ten texts", "texts, or pairs whose scores differ"
    feature_weight = 1.0

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        settings, longest = read_embedder(repository)
        listing = with_tokenizer(replace(listing, args=listing.args | {"embedding": settings}), repository)
        length = min(filter(None, [listing.preprocessing["sequence_length"], longest]))
        return replace(listing, preprocessing=listing.preprocessing | {"sequence_length": length})

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_embedded(path, columns)

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return RankedReader(split, device, spec.preprocessing, spec.architecture.args["embedding"]["prompts"])

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        """For unit vectors, one less their cosine. It holds the student in the teacher's own space."""
        student, teacher = student.float(), teacher.float()
        return ((student - teacher).square().sum(1) / teacher.square().sum(1).clamp_min(1e-12)).mean() / 2

    def direction(self, rows: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        signs = torch.empty_like(rows).bernoulli_(generator=generator).mul_(2).sub_(1)
        return signs / rows.detach().norm(dim=1, keepdim=True).clamp_min(1e-6)

    def measures(self, rows: np.ndarray, truth: Truth) -> list[Measure]:
        return list(_across(rows, rows, truth))

    def beside_teacher(self, rows: np.ndarray, teacher: np.ndarray, truth: Truth) -> list[Measure]:
        """What is left if the index that the teacher has built stays."""
        found = next(_across(rows, teacher, truth), None) or _overlap(rows, teacher, teacher)
        return [replace(found, name=f"{found.name} on the teacher's index")]

    def likeness(self, rows: np.ndarray, teacher: np.ndarray, truth: Truth) -> Measure:
        return _overlap(rows, rows, teacher)


def _across(asking: np.ndarray, indexed: np.ndarray, truth: Truth) -> Iterator[Measure]:
    """Queries, and the first text of each pair, come from `asking`."""
    from sklearn.metrics import ndcg_score  # Every run imports every task.
    from sklearn.preprocessing import normalize

    asking, indexed = normalize(asking), normalize(indexed)
    if truth.is_indexed.any():
        documents, queries = indexed[truth.is_indexed], np.flatnonzero(~truth.is_indexed)
        gains = [ndcg_score([truth.grades(x)], [documents @ asking[x]], k=10) for x in queries.tolist()]
        yield Measure("nDCG@10", np.array(gains))
    elif not np.isnan(truth.scores).all():
        cosines = (asking[::2] * indexed[1::2]).sum(1)
        yield Measure("Spearman", np.column_stack([cosines, truth.scores[::2]]), _spearman)


def _spearman(pairs: np.ndarray) -> float:
    from scipy.stats import spearmanr

    return spearmanr(*pairs.T).statistic if np.ptp(pairs, 0).all() else 0.0


def _overlap(asking: np.ndarray, indexed: np.ndarray, teacher: np.ndarray) -> Measure:
    """The share of each text's nearest neighbours by the teacher that are still found."""
    from sklearn.preprocessing import normalize

    # Copies of a text are equally near, and which of them is found says nothing.
    distinct = np.sort(np.unique(teacher.round(4), axis=0, return_index=True)[1])
    units = [torch.from_numpy(normalize(x[distinct])) for x in (asking, indexed, teacher)]
    count, shares = min(_NEIGHBOURS, len(distinct) // 4), []
    chosen = torch.linspace(0, len(distinct) - 1, min(len(distinct), _MOST_ASKING)).round().long()
    for some in chosen.split(_QUERIES_AT_ONCE) if count else ():
        ours, theirs = (
            (queries[some] @ documents.T).scatter(1, some[:, None], -2).topk(count).indices
            for queries, documents in (units[:2], (units[2], units[2]))
        )
        shares += (ours[:, :, None] == theirs[:, None]).any(2).double().mean(1).tolist()
    return Measure("neighbour overlap", np.array(shares))
