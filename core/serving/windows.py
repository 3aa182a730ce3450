"""Sentences to tag and contexts to answer from, in overlapping windows where they are too long."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

NOWHERE = -1
LONGEST_SAMPLE = 100_000  # This counts characters.
_MOST_SHARED, _LONGEST_QUESTION, _LONGEST_ANSWER = 128, 64, 30  # All three count tokens.


class Window(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    detail: np.ndarray  # Each token has the word that it answers for, or its characters in the context. Or NOWHERE.


class AnswerSpan(NamedTuple):
    """The best answer of a window."""

    score: float
    start: int  # This counts the context's characters.
    end: int
    abstaining: float  # The score of the first token, which says that there is no answer.


def cut_sentence(tokenizer: Any, texts: Sequence[str], length: int) -> Iterator[Window]:
    """A word is answered for by its first token, in the window that shows most around it."""
    encoded = tokenizer.encode(" ".join(texts))
    starts = np.cumsum([0, *(len(word) + 1 for word in texts[:-1])])
    inside = np.flatnonzero([sequence == 0 for sequence in encoded.sequence_ids])
    offsets = encoded.offsets  # By its last character, as a token may begin with the space before its word.
    of_token = np.searchsorted(starts, [max(offsets[x][1] - 1, offsets[x][0]) for x in inside], "right")
    numbers, firsts = np.unique(of_token - 1, return_index=True)
    words = np.full(len(encoded), NOWHERE, np.int32)
    words[inside[firsts]] = numbers
    windows = _places(encoded, 0, length)
    ids, types = _arrays(encoded)

    # A token belongs to the window whose middle is nearest, so the borders lie halfway between the middles.
    middles = np.array([np.median(places) for places in windows])
    owners = np.searchsorted((middles[:-1] + middles[1:]) / 2, np.arange(len(words)))
    for number, places in enumerate(windows):
        yield Window(ids[places], types[places], np.where(owners[places] == number, words[places], NOWHERE))


def cut_context(tokenizer: Any, texts: Sequence[str], length: int) -> Iterator[Window]:
    encoded = tokenizer.encode(*texts)
    in_context = np.array([sequence == 1 for sequence in encoded.sequence_ids])
    offsets = np.where(in_context[:, None], encoded.offsets, NOWHERE).astype(np.int32)
    ids, types = _arrays(encoded)
    for places in _places(encoded, 1, length):
        yield Window(ids[places], types[places], offsets[places])


def longest_question(length: int) -> int:
    """Gives the most tokens of a question, for windows of this length."""
    return min(_LONGEST_QUESTION, length // 3)


def _places(encoded: Any, sequence: int, length: int) -> list[np.ndarray]:
    """The tokens of each window. What stands before and after that sequence is in all of them."""
    kinds = np.array([NOWHERE if x is None else x for x in encoded.sequence_ids])
    inside = np.flatnonzero(kinds == sequence)
    too_much = np.flatnonzero(kinds == 0)[longest_question(length) :] if sequence else inside[:0]
    around = np.setdiff1d(np.flatnonzero(kinds != sequence), too_much)
    room = length - len(around)
    step = room - min(_MOST_SHARED, room // 2)
    starts = [*range(0, len(inside) - room, step), max(0, len(inside) - room)]
    return [np.union1d(around, inside[start : start + room]) for start in starts]


def _arrays(encoded: Any) -> tuple[np.ndarray, np.ndarray]:
    """Call it once for a text, and not for each window: the tokenizer builds these lists anew each time."""
    return np.array(encoded.ids, np.int32), np.array(encoded.type_ids, np.int8)


def best_span(starts: np.ndarray, ends: np.ndarray, offsets: np.ndarray) -> AnswerSpan:
    inside, abstaining = np.flatnonzero(offsets[:, 0] != NOWHERE), float(starts[0] + ends[0])
    if not len(inside):
        return AnswerSpan(-np.inf, 0, 0, abstaining)
    lengths = inside[None] - inside[:, None]
    scores = np.where((lengths >= 0) & (lengths < _LONGEST_ANSWER), starts[inside, None] + ends[inside], -np.inf)
    first, last = inside[list(np.unravel_index(scores.argmax(), scores.shape))]
    return AnswerSpan(float(scores.max()), int(offsets[first, 0]), int(offsets[last, 1]), abstaining)
