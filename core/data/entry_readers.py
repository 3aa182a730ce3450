"""Readers in which a sample gives several inputs: the texts of a pair, a query's passages, or a long text's windows."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from slimgate.core.data.batch import Batch, Entry, Inputs
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.ranked_files import DOCUMENT, INDEXED
from slimgate.core.data.tokens import TextReader, Tokenization
from slimgate.core.serving.prompts import ROLES, Prompts


class EntryReader(TextReader):
    def __init__(
        self, split: Split, device: torch.device, tokenization: Tokenization, entries: list[list[Sample]]
    ) -> None:
        """`entries` has those of each sample."""
        super().__init__(
            split.model_copy(update={"samples": list(itertools.chain(*entries))}), None, device, tokenization
        )
        self._starts = np.cumsum([0, *map(len, entries)])

    def spread(self, most: int | None) -> list[int]:
        """Whole samples, with about so many entries."""
        samples = len(self._starts) - 1
        count = samples if not most or most >= len(self) else math.ceil(samples * most / len(self))
        chosen = np.linspace(0, samples - 1, count).round().astype(int)
        return [entry for sample in chosen for entry in range(*self._starts[sample : sample + 2])]

    def dealt(self, indices: list[int], parts: int) -> list[list[int]]:
        samples = [list(entries) for _, entries in itertools.groupby(indices, lambda index: self.entry(index).group)]
        return [list(itertools.chain(*samples[part::parts])) for part in range(parts)]

    def entry(self, index: int) -> Entry:
        return Entry(index, int(np.searchsorted(self._starts, index, "right")), self.split.samples[index])


class RerankedReader(EntryReader):
    """Reads a sample's first text with each other one."""

    def __init__(self, split: Split, device: torch.device, tokenization: Tokenization) -> None:
        entries = [
            [x._replace(texts=(x.texts[0], text), scores=x.scores[n : n + 1]) for n, text in enumerate(x.texts[1:])]
            for x in split.samples
        ]
        super().__init__(split, device, tokenization, entries)


class EmbeddedReader(EntryReader):
    """Reads each text alone, with the prompt of its role. `settings` are the architecture's `embedding`."""

    def __init__(
        self, split: Split, device: torch.device, tokenization: Tokenization, settings: Mapping[str, Any]
    ) -> None:
        entries = [[sample._replace(texts=(text,)) for text in sample.texts] for sample in split.samples]
        super().__init__(split, device, tokenization, entries)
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
            ids = [text + [tokenization.pad_id] * (tokenization.limit - len(text)) for text in ids]
        return tokenization.pad(ids, prompts=[n % len(ROLES) for n in range(len(ids))]).to(self.device)


def by_sample(truth: list[Entry]) -> list[list[int]]:
    """The places of each sample's entries, which are in order."""
    return [list(places) for _, places in itertools.groupby(range(len(truth)), lambda place: truth[place].group)]
