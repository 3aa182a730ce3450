"""What the tasks share that give one vector for each sample."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from slimgate.core.data.batch import Entry
from slimgate.core.models.scores import Evaluation, FurtherScore
from slimgate.core.tasks.measured import Measure, Measured, signs
from slimgate.core.tasks.plugin import Outputs

NEIGHBOURS = 10
_MOST_ASKING = 2000  # Samples whose neighbours are compared.
_QUERIES_AT_ONCE = 64
_ON_INDEX = "on the teacher's index"
_DISTANCES = {"euclidean": 2.0, "manhattan": 1.0}  # The powers of their norms.


class Embedding(Measured):
    output, feature_weight, fills_index = "embeddings", 1.0, True

    @property
    def similarity(self) -> str:
        """How the model's users compare two vectors: by cosine, dot, euclidean or manhattan."""
        return "cosine"

    def across(self, asking: torch.Tensor, indexed: torch.Tensor, truth: list[Entry]) -> list[Measure]:
        """Scores against the labels, with one model's vectors for the queries and another's for what they search."""
        raise NotImplementedError

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        """For unit vectors, this is one less their cosine. It holds the student in the teacher's own space."""
        student, teacher = student.float(), teacher.float()
        return ((student - teacher).square().sum(1) / teacher.square().sum(1).clamp_min(1e-12)).mean() / 2

    def direction(self, predictions: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        return signs(predictions, generator) / predictions.detach().norm(dim=1, keepdim=True).clamp_min(1e-6)

    def keep(self, predictions: torch.Tensor, teacher: torch.Tensor, truth: list[Entry]) -> np.ndarray:
        return (functional.normalize(predictions, dim=1) if self.similarity == "cosine" else predictions).numpy()

    def measures(self, kept: list[Any], truth: list[Entry]) -> list[Measure]:
        vectors = _stacked(kept)
        return self.across(vectors, vectors, truth)

    def likeness(self, kept: list[Any], teacher: list[Any], truth: list[Entry]) -> Measure:
        vectors = _stacked(kept)
        return self._overlap(vectors, vectors, _stacked(teacher))

    def beside_teacher(self, kept: list[Any], teacher: list[Any], truth: list[Entry]) -> list[Measure]:
        """What is left if the index that the teacher has built stays."""
        ours, theirs = _stacked(kept), _stacked(teacher)
        found = self._search_index(ours, theirs, theirs, truth)
        return [
            replace(found, name=f"{found.name} {_ON_INDEX}"),
            Measure("cosine to the teacher", functional.cosine_similarity(ours, theirs).numpy()),
        ]

    def score(self, batches: Iterable[tuple[torch.Tensor, torch.Tensor, Any]], labels: list[str]) -> Evaluation:
        """The limit also holds for the student's queries on the teacher's index."""
        evaluation = super().score(batches, labels)
        metric = str(evaluation.student.metric)
        teacher, student = (x.named_scores[f"{metric} {_ON_INDEX}"] for x in (evaluation.teacher, evaluation.student))
        on_index = FurtherScore(where=_ON_INDEX, metric=metric, teacher=teacher, student=student)
        return evaluation.model_copy(update={"further": [on_index]})

    def why_index_breaks(self, old: Outputs, new: Outputs, teacher: Outputs | None, limit: float) -> str | None:
        index, truth = self._vectors(old)
        asking, _ = self._vectors(new)
        judge, _ = self._vectors(teacher) if teacher else (index, truth)
        if index.shape != asking.shape:
            return f"its vectors have {index.shape[1]} values, and the new ones {asking.shape[1]}"
        found = _finding_themselves(asking, index)
        if found < 100 - limit:
            return f"only {found:.0f}% of the samples find themselves among its vectors"
        before, after = (self._search_index(queries, index, judge, truth) for queries in (index, asking))
        if (loss := before.points() - after.points()) > limit:
            return f"the new queries lose {loss:.1f} points of {after.name} among its vectors, over {limit:g}"
        return None

    def _vectors(self, outputs: Outputs) -> tuple[torch.Tensor, list[Entry]]:
        """Gives the vectors in the order of the split, however it was batched."""
        (kept,), truth = self._gather(outputs)
        return _stacked(kept), truth

    def _search_index(
        self, asking: torch.Tensor, indexed: torch.Tensor, teacher: torch.Tensor, truth: list[Entry]
    ) -> Measure:
        """Scores a search by the labels or, without any, by the teacher's neighbours."""
        measures = self.across(asking, indexed, truth)
        return measures[0] if measures else self._overlap(asking, indexed, teacher)

    def _overlap(self, asking: torch.Tensor, indexed: torch.Tensor, teacher: torch.Tensor) -> Measure:
        """The share of each sample's nearest neighbours by the teacher that are still found."""
        distinct = _distinct(teacher)
        asking, indexed, teacher = (vectors[distinct] for vectors in (asking, indexed, teacher))
        if not (count := min(NEIGHBOURS, len(distinct) // 4)):
            return Measure("neighbour overlap", np.zeros(0))
        chosen = _some_of(len(distinct))
        _, ours = nearest(asking, indexed, chosen, count, self.similarity)
        _, theirs = nearest(teacher, teacher, chosen, count, self.similarity)
        return Measure("neighbour overlap", (ours[:, :, None] == theirs[:, None]).any(2).double().mean(1).numpy())


def similarities(asking: torch.Tensor, indexed: torch.Tensor, kind: str) -> torch.Tensor:
    """Compares each query with each indexed vector. For the cosine, they must be unit vectors."""
    return -torch.cdist(asking, indexed, _DISTANCES[kind]) if kind in _DISTANCES else asking @ indexed.T


def pair_similarities(first: torch.Tensor, second: torch.Tensor, kind: str) -> torch.Tensor:
    return -(first - second).norm(_DISTANCES[kind], dim=1) if kind in _DISTANCES else (first * second).sum(1)


def nearest(
    asking: torch.Tensor, indexed: torch.Tensor, chosen: torch.Tensor, count: int, kind: str = "cosine"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The similarities and the numbers of each chosen sample's neighbours, itself left out."""
    found = [
        similarities(asking[numbers], indexed, kind).scatter(1, numbers[:, None], -torch.inf).topk(count)
        for numbers in chosen.split(_QUERIES_AT_ONCE)
    ]
    return torch.cat([x.values for x in found]), torch.cat([x.indices for x in found])


def _finding_themselves(asking: torch.Tensor, indexed: torch.Tensor) -> float:
    """The percentage of samples whose own indexed vector is among their nearest.

    It goes by the cosine whatever the model's similarity, since by the dot product a vector need not find itself.
    """
    distinct = _distinct(indexed)
    asking, indexed = (functional.normalize(vectors[distinct], dim=1) for vectors in (asking, indexed))
    if not (count := min(NEIGHBOURS, len(distinct) // 4)):
        return 100.0
    chosen = _some_of(len(distinct))
    others, _ = nearest(asking, indexed, chosen, count)
    return 100 * float((pair_similarities(asking[chosen], indexed[chosen], "cosine") >= others[:, -1]).double().mean())


def _distinct(vectors: torch.Tensor) -> np.ndarray:
    """Copies of a sample are equally near, and which of them is found says nothing."""
    _, firsts = np.unique(vectors.numpy().round(5), axis=0, return_index=True)
    return np.sort(firsts)


def _some_of(count: int) -> torch.Tensor:
    return torch.linspace(0, count - 1, min(count, _MOST_ASKING)).round().long()


def _stacked(kept: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.stack(kept))
