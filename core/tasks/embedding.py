"""What the tasks share that give one vector for each sample."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from slimgate.core.data.batch import Row
from slimgate.core.tasks.measured import Measure, Measured, signs

NEIGHBOURS = 10
_MOST_ASKING = 2000  # Samples whose neighbours are compared.
_QUERIES_AT_ONCE = 64


class Embedding(Measured):
    output, feature_weight, has_own_space = "embeddings", 1.0, True

    def across(self, asking: torch.Tensor, indexed: torch.Tensor, truth: list[Row]) -> list[Measure]:
        """Against the labels, with unit vectors of one model for the queries and of another for what they search."""
        raise NotImplementedError

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        """For unit vectors, one less their cosine. It holds the student in the teacher's own space."""
        student, teacher = student.float(), teacher.float()
        return ((student - teacher).square().sum(1) / teacher.square().sum(1).clamp_min(1e-12)).mean() / 2

    def direction(self, rows: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        return signs(rows, generator) / rows.detach().norm(dim=1, keepdim=True).clamp_min(1e-6)

    def keep(self, rows: torch.Tensor, teacher: torch.Tensor, truth: list[Row]) -> np.ndarray:
        return functional.normalize(rows, dim=1).numpy()

    def measures(self, kept: list[Any], truth: list[Row]) -> list[Measure]:
        return self.across(units := _stacked(kept), units, truth)

    def likeness(self, kept: list[Any], teacher: list[Any], truth: list[Row]) -> Measure:
        return _overlap(units := _stacked(kept), units, _stacked(teacher))

    def beside_teacher(self, kept: list[Any], teacher: list[Any], truth: list[Row]) -> list[Measure]:
        """What is left if the index that the teacher has built stays."""
        ours, theirs = _stacked(kept), _stacked(teacher)
        found, *_ = self.across(ours, theirs, truth) or [_overlap(ours, theirs, theirs)]
        return [
            replace(found, name=f"{found.name} on the teacher's index"),
            Measure("cosine to the teacher", (ours * theirs).sum(1).numpy()),
        ]


def nearest(asking: torch.Tensor, indexed: torch.Tensor, chosen: torch.Tensor, count: int) -> tuple[Any, Any]:
    """The cosines and the numbers of each chosen sample's neighbours, itself left out."""
    found = [(asking[x] @ indexed.T).scatter(1, x[:, None], -2).topk(count) for x in chosen.split(_QUERIES_AT_ONCE)]
    return torch.cat([x.values for x in found]), torch.cat([x.indices for x in found])


def _stacked(kept: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.stack(kept))


def _overlap(asking: torch.Tensor, indexed: torch.Tensor, teacher: torch.Tensor) -> Measure:
    """The share of each sample's nearest neighbours by the teacher that are still found."""
    # Copies of a sample are equally near, and which of them is found says nothing.
    distinct = np.sort(np.unique(teacher.numpy().round(5), axis=0, return_index=True)[1])
    asking, indexed, teacher = (x[distinct] for x in (asking, indexed, teacher))
    if not (count := min(NEIGHBOURS, len(distinct) // 4)):
        return Measure("neighbour overlap", np.zeros(0))
    chosen = torch.linspace(0, len(distinct) - 1, min(len(distinct), _MOST_ASKING)).round().long()
    ours, theirs = nearest(asking, indexed, chosen, count)[1], nearest(teacher, teacher, chosen, count)[1]
    return Measure("neighbour overlap", (ours[:, :, None] == theirs[:, None]).any(2).double().mean(1).numpy())
