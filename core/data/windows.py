"""Sentences to tag and contexts to answer from, in overlapping windows where they are too long."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache, cached
from torch.nn import functional

from slimgate.core.base.errors import InputError
from slimgate.core.data.batch import Batch, Inputs, Row
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.row_readers import RowReader
from slimgate.core.data.tokens import TOKENIZER, Tokenization

NOWHERE = -1
IMPOSSIBLE = -1e4  # A logit, within the range of fp16.
_MOST_SHARED, _LONGEST_QUESTION = 128, 64
_LONGEST_SAMPLE = 100_000


class Window(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    detail: np.ndarray  # For each token: the word that it answers for, or its characters in the context. Or NOWHERE.


class Words(Inputs):
    def predicting(self, activation: torch.Tensor) -> torch.Tensor:
        """A row for each token."""
        assert self.mask is not None
        return activation[self.mask.to(activation.device)]


@dataclass(frozen=True)
class Question(Inputs):
    width: int

    def predicting(self, activation: torch.Tensor) -> torch.Tensor:
        """A row for each window: the logits of `width` starts, and of as many ends."""
        assert self.mask is not None
        logits = activation.unflatten(1, (2, -1)).masked_fill(~self.mask[:, None].to(activation.device), IMPOSSIBLE)
        return functional.pad(logits, (0, self.width - logits.shape[2]), value=IMPOSSIBLE).flatten(1)


Cutter = Callable[[Any, Sample, int], Iterator[Window]]


class OverlapReader(RowReader):
    """The detail of a row is that of its window."""

    def __init__(
        self, split: Split, device: torch.device, tokenization: Tokenization, cut: Cutter, kind: Callable[..., Inputs]
    ) -> None:
        found = _cut_all(tuple(split.samples), tokenization, cut)
        super().__init__(split, device, tokenization, [[x] * len(y) for x, y in zip(split.samples, found, strict=True)])
        self._windows, self._kind = [window for windows in found for window in windows], kind

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        windows = [self._windows[index] for index in indices]
        padded = self._tokenization.pad([x.ids.tolist() for x in windows], [x.types.tolist() for x in windows])
        return self.answered(self._kind(padded.tensors).to(self.device), indices)

    def row(self, index: int) -> Row:
        return super().row(index)._replace(detail=self._windows[index].detail)

    def heaviest(self, batch: Batch) -> Batch:
        return batch.changed(lambda x: functional.pad(x, (0, self._tokenization.sequence_length - x.shape[1])))

    def arranged(self, indices: list[int]) -> list[int]:
        return sorted(indices, key=self._lengths.__getitem__)

    @functools.cached_property
    def _lengths(self) -> list[int]:
        return [len(window.ids) for window in self._windows]


def cut_sentence(tokenizer: Any, sample: Sample, length: int) -> Iterator[Window]:
    """A word is answered for by its first token, in the window that shows most around it."""
    encoded = tokenizer.encode(" ".join(sample.texts))
    starts = np.cumsum([0, *(len(word) + 1 for word in sample.texts[:-1])])
    inside = np.flatnonzero([sequence == 0 for sequence in encoded.sequence_ids])
    offsets = encoded.offsets  # By its last character, as a token may begin with the space before its word.
    of_token = np.searchsorted(starts, [max(offsets[x][1] - 1, offsets[x][0]) for x in inside], "right")
    numbers, firsts = np.unique(of_token - 1, return_index=True)
    words = np.full(len(encoded), NOWHERE, np.int32)
    words[inside[firsts]] = numbers
    windows = _places(encoded, 0, length)
    middles = np.array([np.median(places) for places in windows])
    owners = np.abs(np.arange(len(words))[:, None] - middles).argmin(1)
    for number, places in enumerate(windows):
        yield _window(encoded, places, np.where(owners == number, words, NOWHERE))


def cut_context(tokenizer: Any, sample: Sample, length: int) -> Iterator[Window]:
    encoded = tokenizer.encode(*sample.texts)
    in_context = np.array([sequence == 1 for sequence in encoded.sequence_ids])
    offsets = np.where(in_context[:, None], encoded.offsets, NOWHERE).astype(np.int32)
    for places in _places(encoded, 1, length):
        yield _window(encoded, places, offsets)


def _places(encoded: Any, sequence: int, length: int) -> list[np.ndarray]:
    """The tokens of each window. What stands before and after that sequence is in all of them."""
    kinds = np.array([NOWHERE if x is None else x for x in encoded.sequence_ids])
    inside = np.flatnonzero(kinds == sequence)
    too_much = np.flatnonzero(kinds == 0)[min(_LONGEST_QUESTION, length // 3) :] if sequence else inside[:0]
    around = np.setdiff1d(np.flatnonzero(kinds != sequence), too_much)
    room = length - len(around)
    step = room - min(_MOST_SHARED, room // 2)
    starts = [*range(0, len(inside) - room, step), max(0, len(inside) - room)]
    return [np.union1d(around, inside[start : start + room]) for start in starts]


def _window(encoded: Any, places: np.ndarray, detail: np.ndarray) -> Window:
    return Window(np.array(encoded.ids, np.int32)[places], np.array(encoded.type_ids, np.int8)[places], detail[places])


# Every stage reads the splits anew, and in one process they share this pass.
@cached(LRUCache(3), key=lambda samples, x, cut: (samples, x.files[TOKENIZER], x.sequence_length, cut))
def _cut_all(samples: tuple[Sample, ...], tokenization: Tokenization, cut: Cutter) -> list[list[Window]]:
    if endless := next((x for x in samples if sum(map(len, x.texts)) > _LONGEST_SAMPLE), None):
        raise InputError(f"{endless.name} has over {_LONGEST_SAMPLE:,} characters. Split it into several samples.")
    tokenizer = tokenization.open_tokenizer(truncate=False)
    return [list(cut(tokenizer, sample, tokenization.sequence_length)) for sample in samples]
