"""Readers in which a sample gives several inputs: the texts of a pair, a query's passages, or a long text's windows."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from slimgate.core.data.batch import Batch, Inputs, Row
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.ranked_files import DOCUMENT, INDEXED
from slimgate.core.data.tokens import TextReader, Tokenization
from slimgate.core.serving.prompts import ROLES, Prompts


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
    """Reads each text alone, with the prompt of its role. `settings` are the architecture's `embedding`."""

    def __init__(
        self, split: Split, device: torch.device, tokenization: Tokenization, settings: Mapping[str, Any]
    ) -> None:
        rows = [[sample._replace(texts=(text,)) for text in sample.texts] for sample in split.samples]
        super().__init__(split, device, tokenization, rows)
        self._prompts = Prompts(self._encoder, settings)

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        samples = [self.split.samples[index] for index in indices]
        encoded = [self._prompts.encode(DOCUMENT if x.role == INDEXED else x.role, x.texts[0]) for x in samples]
        inputs = self._tokenization.pad([x.ids for x in encoded], prompts=[x.prompt for x in encoded])
        return self.answered(inputs.to(self.device), indices)

    def inputs_of(self, ids: list[list[int]], types: list[list[int]]) -> Inputs:
        """The texts take the roles in turn."""
        tokenization = self._tokenization
        if tokenization.padded:
            ids = [row + [tokenization.pad_id] * (tokenization.limit - len(row)) for row in ids]
        return tokenization.pad(ids, prompts=[n % len(ROLES) for n in range(len(ids))]).to(self.device)


def by_sample(truth: list[Row]) -> list[list[int]]:
    """The places of each sample's rows, which are in order."""
    return [list(places) for _, places in itertools.groupby(range(len(truth)), lambda place: truth[place].group)]
