"""Greedy and beam search for an encoder-decoder, which find the text that transformers' `generate` does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

_BLOCK = 128


class Steps(Protocol):
    def read(self, tokens: np.ndarray) -> np.ndarray:
        """Takes more tokens of each beam, and gives the logits after each as (beam, token, vocabulary)."""

    def reorder(self, beams: list[int]) -> None:
        """From now on, each beam continues the one with this number."""


class Found(NamedTuple):
    tokens: list[int]  # These come after the opening, and lack the token that ends the text.
    has_ended: bool  # If not, it was cut off at the most tokens.
    steps: int


@dataclass(frozen=True)
class Constraints:
    """The tokens that a text may go on with."""

    settings: Mapping[str, Any]  # The manifest's `generation`.
    opening: list[int]
    further: Callable[[np.ndarray, list[int]], None] | None = None  # Is called as `apply` is, after all else.

    @property
    def most_tokens(self) -> int:
        wanted, positions = self.settings["max_new_tokens"], self.settings["positions"]
        return min(wanted, positions - len(self.opening)) if positions else wanted

    def apply(self, scores: np.ndarray, new: list[int]) -> None:
        """Changes the scores of one beam, which has written the `new` tokens so far."""
        settings, text = self.settings, self.opening + new
        if (penalty := settings["repetition_penalty"]) != 1:
            used = list(set(text))
            scores[used] = np.where(scores[used] < 0, scores[used] * penalty, scores[used] / penalty)
        if size := settings["no_repeat_ngram_size"]:
            scores[_repeating(text, size)] = -np.inf
        if len(new) < settings["min_new_tokens"]:
            scores[settings["eos_token_ids"]] = -np.inf

        if not new and settings["forced_bos_token_id"] is not None:
            _force(scores, settings["forced_bos_token_id"])
        if len(new) == self.most_tokens - 1 and settings["forced_eos_token_id"] is not None:
            _force(scores, settings["forced_eos_token_id"])
        scores[settings["suppress_tokens"]] = -np.inf
        if len(new) == (0 if settings["forced_bos_token_id"] is None else 1):
            scores[settings["begin_suppress_tokens"]] = -np.inf
        if self.further:
            self.further(scores, new)


def _repeating(text: list[int], size: int) -> list[int]:
    """The tokens that would complete an n-gram which the text has already."""
    ending = text[len(text) - size + 1 :]
    return [text[at + size - 1] for at in range(len(text) - size + 1) if text[at : at + size - 1] == ending]


def _force(scores: np.ndarray, token: int) -> None:
    scores[:] = -np.inf
    scores[token] = 0


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def search(steps: Steps, constraints: Constraints) -> Found:
    find = _greedy if constraints.settings["num_beams"] == 1 else _beam_search
    tokens, count = find(steps, constraints)
    if tokens[-1] not in constraints.settings["eos_token_ids"]:
        return Found(tokens, False, count)
    was_forced = len(tokens) == constraints.most_tokens and constraints.settings["forced_eos_token_id"] is not None
    return Found(tokens[:-1], not was_forced, count)


def _greedy(steps: Steps, constraints: Constraints) -> tuple[list[int], int]:
    new: list[int] = []
    unread = constraints.opening
    while len(new) < constraints.most_tokens:
        scores = steps.read(np.array([unread]))[0, -1]
        constraints.apply(scores, new)
        unread = [int(scores.argmax())]
        new += unread
        if new[-1] in constraints.settings["eos_token_ids"]:
            break
    return new, len(new)


class _Hypothesis(NamedTuple):
    score: float
    tokens: list[int]
    beam: int = 0  # That it continues.


def _beam_search(steps: Steps, constraints: Constraints) -> tuple[list[int], int]:
    settings = constraints.settings
    width, ends = settings["num_beams"], settings["eos_token_ids"]
    running: list[_Hypothesis] = [_Hypothesis(0.0, [])]
    finished: list[_Hypothesis] = []
    unread = [constraints.opening]
    for length in range(1, constraints.most_tokens + 1):
        scores = log_softmax(steps.read(np.array(unread))[:, -1])
        for row, hypothesis in zip(scores, running, strict=True):
            constraints.apply(row, hypothesis.tokens)
        scores = log_softmax(scores) if settings["renormalize_logits"] else scores

        # So many leave a full beam, even if each of the best hypotheses ends here.
        continued, running = _best_continuations(running, scores, (1 + len(ends)) * width), []
        for rank, hypothesis in enumerate(continued):
            if hypothesis.tokens[-1] not in ends and length < constraints.most_tokens:
                running.append(hypothesis)
            elif rank < width:
                finished.append(hypothesis._replace(score=hypothesis.score / length ** settings["length_penalty"]))
        running, finished = running[:width], sorted(finished, reverse=True)[:width]

        if not running or (len(finished) == width and _is_settled(running[0], finished[-1], constraints)):
            break
        steps.reorder([hypothesis.beam for hypothesis in running])
        unread = [hypothesis.tokens[-1:] for hypothesis in running]
    return finished[0].tokens, length


def _best_continuations(running: list[_Hypothesis], scores: np.ndarray, count: int) -> list[_Hypothesis]:
    found = []
    for beam, (row, hypothesis) in enumerate(zip(scores, running, strict=True)):
        for token in _best_tokens(row, count):
            found.append(_Hypothesis(hypothesis.score + float(row[token]), [*hypothesis.tokens, token], beam))
    return sorted(found, key=lambda hypothesis: -hypothesis.score)[:count]


def _best_tokens(scores: np.ndarray, count: int) -> list[int]:
    """The best of each block of the vocabulary bound the best of all from below, which spares sorting the others."""
    peaks = np.sort(np.maximum.reduceat(scores, np.arange(0, len(scores), _BLOCK)))
    lowest = peaks[-count] if len(peaks) >= count else -np.inf
    tokens = np.flatnonzero(scores >= max(lowest, np.finfo(np.float32).min))
    return tokens[np.argsort(-scores[tokens], kind="stable")[:count]].tolist()


def _is_settled(best_running: _Hypothesis, worst_finished: _Hypothesis, constraints: Constraints) -> bool:
    """Whether the search may end, once it has a full beam of finished texts."""
    stopping, penalty = constraints.settings["early_stopping"], constraints.settings["length_penalty"]
    if stopping is True:
        return True
    length = constraints.most_tokens if stopping == "never" and penalty > 0 else len(best_running.tokens)
    return best_running.score / length**penalty <= worst_finished.score
