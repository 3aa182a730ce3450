"""Batches for embedders and rerankers. A sample may give several rows, whose truth says how they belong together."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.ranked_files import DOCUMENT, INDEXED
from slimgate.core.data.tokens import TextReader, Tokenization

_NUMBER, _SAMPLE, _INDEXED, _SCORE, _RELEVANT = range(5)


@dataclass(frozen=True)
class Truth:
    """Of the rows of a whole pass, in the order of their split. It travels as a batch's labels."""

    values: np.ndarray

    @classmethod
    def gather(cls, batches: list[torch.Tensor]) -> tuple["Truth", np.ndarray]:
        """Also gives the order that puts the batches' rows into that of their split."""
        values = torch.cat(batches).cpu().numpy()
        order = values[:, _NUMBER].argsort()
        return cls(values[order]), order

    @property
    def scores(self) -> np.ndarray:
        """NaN where there is none."""
        return self.values[:, _SCORE]

    @property
    def is_indexed(self) -> np.ndarray:
        return self.values[:, _INDEXED] == 1

    def groups(self) -> list[np.ndarray]:
        """The rows of each sample."""
        return np.split(np.arange(len(self.values)), np.flatnonzero(np.diff(self.values[:, _SAMPLE])) + 1)

    def grades(self, query: int) -> np.ndarray:
        """The relevance of each indexed document."""
        grades, judged = np.zeros(self.is_indexed.sum()), self.values[query, _RELEVANT:].reshape(-1, 2)
        judged = judged[~np.isnan(judged[:, 0])]
        grades[judged[:, 0].astype(int)] = judged[:, 1]
        return grades


class RankedReader(TextReader):
    """An embedder reads each text of a sample alone, after its prompt. A reranker reads the first with each other."""

    def __init__(
        self, split: Split, device: torch.device, tokenization: Tokenization, prompts: Mapping[str, str] | None
    ) -> None:
        """`prompts` are by role, and None for a reranker."""
        rows = [_rows_of(sample, prompts) for sample in split.samples]
        super().__init__(split.model_copy(update={"samples": list(itertools.chain(*rows))}), [], device, tokenization)
        self._starts = np.cumsum([0, *map(len, rows)])
        indexed = [sample.name for sample in split.samples if sample.role == INDEXED]
        self._document = {name: number for number, name in enumerate(indexed)}
        self._most_relevant = max(len(sample.relevant) for sample in split.samples)

    def spread(self, most: int | None) -> list[int]:
        """Whole samples, with about so many rows."""
        samples = len(self._starts) - 1
        count = samples if not most or most >= len(self) else math.ceil(samples * most / len(self))
        chosen = np.linspace(0, samples - 1, count).round().astype(int)
        return [row for sample in chosen for row in range(*self._starts[sample : sample + 2])]

    def labels(self, indices: Sequence[int], device: torch.device | None = None) -> torch.Tensor:
        values = np.full((len(indices), _RELEVANT + 2 * self._most_relevant), np.nan)
        values[:, _NUMBER], values[:, _SAMPLE] = indices, np.searchsorted(self._starts, indices, "right")
        for row, sample in zip(values, (self.split.samples[index] for index in indices), strict=True):
            row[_INDEXED] = sample.role == INDEXED
            if sample.relevant:
                judged = np.column_stack([[self._document[name] for name in sample.relevant], sample.scores])
                row[_RELEVANT : _RELEVANT + judged.size] = judged.flatten()
            elif sample.scores:
                (row[_SCORE],) = sample.scores
        return torch.from_numpy(values)


def _rows_of(sample: Sample, prompts: Mapping[str, str] | None) -> list[Sample]:
    if prompts is None:
        query, *passages = sample.texts
        return [sample._replace(texts=(query, x), scores=sample.scores[n : n + 1]) for n, x in enumerate(passages)]
    prompt = prompts.get(DOCUMENT if sample.role == INDEXED else sample.role, "")
    return [sample._replace(texts=(prompt + text,)) for text in sample.texts]
