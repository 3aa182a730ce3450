"""Readers in which a sample gives several inputs: the texts of a pair, a query's passages, or a long text's windows."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from slimgate.core.data.batch import Batch, Row
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.ranked_files import DOCUMENT, INDEXED
from slimgate.core.data.tokens import TextReader, Tokenization
from slimgate.core.serving.whole_samples import ROLES, gap_after


class RowReader(TextReader):
    def __init__(
        self, split: Split, device: torch.device, tokenization: Tokenization, rows: list[list[Sample]]
    ) -> None:
        """`rows` has those of each sample."""
        super().__init__(split.model_copy(update={"samples": list(itertools.chain(*rows))}), None, device, tokenization)
        self._starts = np.cumsum([0, *map(len, rows)])

    def spread(self, most: int | None) -> list[int]:
        """Whole samples, with about so many rows."""
        samples = len(self._starts) - 1
        count = samples if not most or most >= len(self) else math.ceil(samples * most / len(self))
        chosen = np.linspace(0, samples - 1, count).round().astype(int)
        return [row for sample in chosen for row in range(*self._starts[sample : sample + 2])]

    def dealt(self, indices: list[int], parts: int) -> list[list[int]]:
        samples = [list(rows) for _, rows in itertools.groupby(indices, lambda index: self.row(index).group)]
        return [list(itertools.chain(*samples[part::parts])) for part in range(parts)]

    def row(self, index: int) -> Row:
        return Row(index, int(np.searchsorted(self._starts, index, "right")), self.split.samples[index])


class RerankedReader(RowReader):
    """Reads a sample's first text with each other one."""

    def __init__(self, split: Split, device: torch.device, tokenization: Tokenization) -> None:
        rows = [
            [x._replace(texts=(x.texts[0], text), scores=x.scores[n : n + 1]) for n, text in enumerate(x.texts[1:])]
            for x in split.samples
        ]
        super().__init__(split, device, tokenization, rows)


class EmbeddedReader(RowReader):
    """Reads each text alone. `prompts` are by role."""

    def __init__(
        self, split: Split, device: torch.device, tokenization: Tokenization, prompts: Mapping[str, str]
    ) -> None:
        gaps = [gap_after(prompts.get(role, "")) for role in ROLES]
        rows = [[x._replace(texts=(gaps[_prompt(x)] + text,)) for text in x.texts] for x in split.samples]
        super().__init__(split, device, tokenization, rows)

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        samples = [self.split.samples[index] for index in indices]
        ids = [self.encode(index).ids for index in indices]
        return self.answered(self._tokenization.pad(ids, prompts=list(map(_prompt, samples))).to(self.device), indices)


def by_sample(truth: list[Row]) -> list[list[int]]:
    """The places of each sample's rows, which are in order."""
    return [list(places) for _, places in itertools.groupby(range(len(truth)), lambda place: truth[place].group)]


def _prompt(sample: Sample) -> int:
    return ROLES.index(DOCUMENT if sample.role == INDEXED else sample.role)
