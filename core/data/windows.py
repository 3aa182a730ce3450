"""Batches of the windows into which sentences to tag and contexts to answer from are cut."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache, cached
from torch.nn import functional

from slimgate.core.base.errors import InputError
from slimgate.core.data.batch import Batch, Entry, Inputs
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.entry_readers import EntryReader
from slimgate.core.data.tokens import TOKENIZER, Tokenization
from slimgate.core.serving.windows import LONGEST_SAMPLE, Window, cut_context

IMPOSSIBLE = -1e4  # A logit, within the range of fp16.


class Words(Inputs):
    def predicting(self, activation: torch.Tensor) -> torch.Tensor:
        """A entry for each token."""
        assert self.mask is not None
        return activation[self.mask.to(activation.device)]


@dataclass(frozen=True)
class Question(Inputs):
    width: int

    def predicting(self, activation: torch.Tensor) -> torch.Tensor:
        """A entry for each window: the logits of `width` starts, and of as many ends."""
        assert self.mask is not None
        logits = activation.unflatten(1, (2, -1)).masked_fill(~self.mask[:, None].to(activation.device), IMPOSSIBLE)
        return functional.pad(logits, (0, self.width - logits.shape[2]), value=IMPOSSIBLE).flatten(1)


Cutter = Callable[[Any, Sequence[str], int], Iterator[Window]]


class OverlapReader(EntryReader):
    """The detail of an entry is that of its window."""

    def __init__(
        self, split: Split, device: torch.device, tokenization: Tokenization, cut: Cutter, kind: Callable[..., Inputs]
    ) -> None:
        found = _cut_all(tuple(split.samples), tokenization, cut)
        super().__init__(split, device, tokenization, [[x] * len(y) for x, y in zip(split.samples, found, strict=True)])
        self._windows, self._kind = [window for windows in found for window in windows], kind
        self._cut = cut

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        windows = [self._windows[index] for index in indices]
        inputs = self.inputs_of([x.ids.tolist() for x in windows], [x.types.tolist() for x in windows])
        return self.answered(inputs, indices)

    def inputs_of(self, ids: list[list[int]], types: list[list[int]]) -> Inputs:
        return self._kind(self._tokenization.pad(ids, types).tensors).to(self.device)

    @property
    def reads_pairs(self) -> bool:
        return self._cut is cut_context

    def entry(self, index: int) -> Entry:
        return super().entry(index)._replace(detail=self._windows[index].detail)

    def count_tokens(self, index: int) -> int:
        return self._lengths[index]

    def heaviest(self, batch: Batch) -> Batch:
        return batch.changed(lambda x: functional.pad(x, (0, self._tokenization.sequence_length - x.shape[1])))

    def arranged(self, indices: list[int]) -> list[int]:
        return sorted(indices, key=self._lengths.__getitem__)

    @functools.cached_property
    def _lengths(self) -> list[int]:
        return [len(window.ids) for window in self._windows]


# Every stage reads the splits anew, and in one process they share this pass.
@cached(LRUCache(4), key=lambda samples, x, cut: (samples, x.files[TOKENIZER], x.limit, cut))
def _cut_all(samples: tuple[Sample, ...], tokenization: Tokenization, cut: Cutter) -> list[list[Window]]:
    if endless := next((x for x in samples if sum(map(len, x.texts)) > LONGEST_SAMPLE), None):
        raise InputError(f"{endless.name} has over {LONGEST_SAMPLE:,} characters. Split it into several samples.")
    tokenizer = tokenization.open_tokenizer(truncate=False)
    return [list(cut(tokenizer, sample.texts, tokenization.limit)) for sample in samples]
