"""From texts to tensors: whole texts for a classifier, and windows of running text for a language model."""

import functools
import itertools
import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from cachetools import LRUCache, cached
from pydantic import Field
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from slimgate.core.base.errors import InputError, needs_extra
from slimgate.core.base.progress import log
from slimgate.core.base.record import Record
from slimgate.core.data.batch import IDS, MASK, NO_TARGET, PROMPT, TYPES, Batch, Inputs, Reader
from slimgate.core.data.chats import CHAT, open_template
from slimgate.core.data.dataset import Split
from slimgate.core.serving.texts import TextTokenizer

TOKENIZER = "tokenizer.json"
_MEASURED_TEXTS = 2000
_PIECE = re.compile(r".{1,65000}\S{0,500}", re.DOTALL)  # So much running text is tokenised at once.
_MIXED_IN_SHARE = 0.3
_SCORED_TOKENS = 512  # Each has a logit for the whole vocabulary.


@dataclass(frozen=True)
class PromptedInputs(Inputs):
    """The model puts a prompt into each text, so its layers see more tokens than it is given."""

    lengths: tuple[int, ...]
    most: int | None  # The model drops the padding beyond so many tokens.

    @property
    def mask(self) -> torch.Tensor:
        given = self.tensors[MASK]
        counts = given.sum(1) + given.new_tensor(self.lengths)[self.tensors[PROMPT]]
        return torch.arange(given.shape[1] + max(self.lengths), device=given.device)[: self.most] < counts[:, None]


class Tokenization(Record):
    size_key: ClassVar = "sequence_length"  # This key of the workload sets the size.

    sequence_length: int  # What is timed, and what training reads of a text. A language model's windows are so long.
    vocabulary_size: int
    pad_id: int
    token_types: bool
    files: dict[str, str] = {}  # In a bundle these stand beside the manifest, not in it.
    prompt_lengths: list[int] = Field(default=[], exclude_if=lambda lengths: not lengths)
    most_tokens: int | None = Field(default=None, exclude_if=lambda most: most is None)  # The prompt counts too.
    # Texts are then padded to the full length, and have no mask.
    padded: bool = Field(default=False, exclude_if=lambda padded: not padded)
    # If the workload takes its lengths from the data, these are the training texts', sorted and thinned evenly.
    lengths: list[int] = Field(default=[], exclude_if=lambda lengths: not lengths)
    # The most tokens that are scored and served, if that is more than `sequence_length`.
    max_length: int | None = Field(default=None, exclude_if=lambda length: length is None)
    refused_beyond: int | None = Field(default=None, exclude_if=lambda length: length is None)
    truncation_side: Literal["left", "right"] = Field(default="right", exclude_if=lambda side: side == "right")

    @property
    def has_chat_template(self) -> bool:
        return "chat_template.jinja" in self.files

    @property
    def limit(self) -> int:
        """The most tokens that the model reads of a text."""
        return self.max_length or self.sequence_length

    @property
    def longest_served(self) -> int:
        """The limit, less the room for a prompt."""
        return self.limit - max(self.prompt_lengths, default=0)

    def for_training(self) -> Self:
        """Training cuts texts at the timed length, so that a few long ones do not decide its memory."""
        return self.model_copy(update={"max_length": None})

    @property
    def longest_text(self) -> int:
        return self.sequence_length - max(self.prompt_lengths, default=0)

    @property
    def shape(self) -> tuple[int]:
        return (self.sequence_length,)

    def open_tokenizer(self, truncate: bool) -> Any:
        return self.encoder().cut if truncate else self.encoder().uncut

    def bare_tokenizer(self) -> Any:
        """One that neither cuts nor pads."""
        tokenizer = self.open_tokenizer(truncate=False)
        tokenizer.no_padding()
        return tokenizer

    def encoder(self) -> TextTokenizer:
        with needs_extra("transformers"):
            import tokenizers  # noqa: F401  Fail here, with the way to install it.
        return TextTokenizer(self.files[TOKENIZER], dict(self))

    def pad(
        self, ids: list[list[int]], types: list[list[int]] | None = None, prompts: list[int] | None = None
    ) -> Inputs:
        def padded(rows: list[list[int]], value: int) -> torch.Tensor:
            return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, value)

        tensors = {IDS: padded(ids, self.pad_id), MASK: padded([[1] * len(row) for row in ids], 0)}
        if self.token_types:
            tensors[TYPES] = padded(types, 0) if types else torch.zeros_like(tensors[IDS])
        if self.prompt_lengths:
            tensors[PROMPT] = torch.tensor(prompts or [0] * len(ids))
            return PromptedInputs(tensors, tuple(self.prompt_lengths), self.most_tokens)
        return Inputs(tensors)

    def example(self, batch_size: int, ragged: bool = False) -> Inputs:
        """Random tokens at the full length or, for checks, a few of uneven lengths."""
        shape = (batch_size, min(12, self.longest_text - 1) if ragged else self.longest_text)
        rows = torch.randint(self.vocabulary_size, shape, generator=torch.Generator().manual_seed(0)).tolist()
        ids = [row[: max(2, len(row) - 3 * index)] for index, row in enumerate(rows)] if ragged else rows
        types = [[int(2 * place >= len(row)) for place in range(len(row))] for row in ids]
        return self.pad(ids, types, [index % max(1, len(self.prompt_lengths)) for index in range(batch_size)])


class TextReader(Reader):
    def __init__(
        self, split: Split, labels: list[str] | None, device: torch.device, tokenization: Tokenization
    ) -> None:
        super().__init__(split, labels, device)
        self._tokenization, self._encoder = tokenization, tokenization.encoder()

    def encode(self, index: int) -> Any:
        return self._encoder.encode(self.split.samples[index].texts)

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        encoded = list(map(self.encode, indices))
        return self.answered(self.inputs_of([x.ids for x in encoded], [x.type_ids for x in encoded]), indices)

    def inputs_of(self, ids: list[list[int]], types: list[list[int]]) -> Inputs:
        return self._tokenization.pad(ids, types).to(self.device)

    @property
    def reads_pairs(self) -> bool:
        return len(self.split.samples[0].texts) > 1

    def check(self) -> None:
        self._refuse_endless_texts()
        lengths, timed, limit = self._lengths, self._tokenization.sequence_length, self._tokenization.limit
        if cut := sum(length > limit for length in lengths):
            log.info("%d of %d texts that were measured are cut to the model's %d tokens.", cut, len(lengths), limit)
        if limit > timed and (longer := sum(length > timed for length in lengths)):
            log.warning(
                "%d of %d texts that were measured have more than the %d tokens of workload.sequence_length. "
                "They are scored and served at their own length, which takes longer.",
                *(longer, len(lengths), timed),
            )

    def _refuse_endless_texts(self) -> None:
        if not (most := self._tokenization.refused_beyond):
            return
        for sample in self.split.samples:
            # A token has at least one byte, which spares most texts the tokenizer.
            texts = self._encoder.shortened(sample.texts)
            if len("".join(texts).encode()) > most / 2 and len(self._encoder.uncut.encode(*texts)) > most:
                raise InputError(
                    f"{sample.name} has over {most:,} tokens, and a file's memory grows with the square of a text's "
                    f"length. Set model.max_length: {most} cuts such texts, and {self._tokenization.limit} reads them."
                )

    def lengths(self) -> list[int]:
        return [min(length, self._tokenization.longest_served) for length in self._lengths]

    def mean_length(self) -> float:
        return statistics.fmean(min(length, self._tokenization.sequence_length) for length in self._lengths)

    def count_tokens(self, index: int) -> int:
        return len(self.encode(index))

    def grouped(self, indices: list[int]) -> list[list[int]]:
        """Texts beyond the timed length come in smaller batches, as attention's memory grows with its square."""
        groups = super().grouped(indices)
        if not self.in_any_order or not self._tokenization.max_length:
            return groups
        smaller = []
        for group in groups:
            parts = math.ceil((self.count_tokens(group[-1]) / self._tokenization.sequence_length) ** 2)
            size = max(1, len(group) // max(1, parts))
            smaller += [group[start : start + size] for start in range(0, len(group), size)]
        return smaller

    def heaviest(self, batch: Batch) -> Batch:
        return replace(batch, inputs=self._tokenization.example(len(batch)).to(self.device))

    def shuffled(self, rng: np.random.Generator) -> list[int]:
        return self.in_runs(super().shuffled(rng), rng)

    def arranged(self, indices: list[int]) -> list[int]:
        return sorted(indices, key=lambda index: sum(map(len, self.split.samples[index].texts)))

    @functools.cached_property
    def _lengths(self) -> list[int]:
        texts = (self.split.samples[index].texts for index in self.spread(_MEASURED_TEXTS))
        return [len(self._encoder.uncut.encode(*self._encoder.shortened(x))) for x in texts]


class WindowReader(Reader):
    """Joins the texts of a split, and cuts them into windows that are each read with no earlier context."""

    # Gives the tokens of further texts, which take the place of a share of the training windows.
    mixed_in: Callable[[], list[list[int]]] | None = None

    def __init__(self, split: Split, device: torch.device, tokenization: Tokenization) -> None:
        super().__init__(split, [], device)
        self.scored_together = max(1, _SCORED_TOKENS // tokenization.sequence_length)
        self._tokenization, word = tokenization, tokenization.open_tokenizer(truncate=False).encode("a")
        # Some models expect a start token before any text.
        self._opening = word.ids[: len(list(itertools.takewhile(bool, word.special_tokens_mask)))]
        self._stride = tokenization.sequence_length - len(self._opening)

    def __len__(self) -> int:
        # With no start token before it, a last window of one token would predict nothing.
        return -(-(len(self._tokens) - (not self._opening)) // self._stride)

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        starts = [index * self._stride for index in indices]
        if draws:
            last = max(0, len(self._tokens) - self._stride)
            starts = [min(last, x + int(rng.integers(self._stride))) for x, rng in zip(starts, draws, strict=True)]
        windows = [self._opening + self._tokens[start : start + self._stride].tolist() for start in starts]
        if draws and self.mixed_in and (others := self.mixed_in()):
            for place, rng in enumerate(draws):
                if rng.random() < _MIXED_IN_SHARE:
                    windows[place] = others[rng.integers(len(others))]
        inputs = self._tokenization.pad(windows).to(self.device)
        known = inputs.tensors[IDS].masked_fill(inputs.tensors[MASK] == 0, NO_TARGET)
        return Batch(inputs, functional.pad(known[:, 1:], (0, 1), value=NO_TARGET))

    def check(self) -> None:
        if len(self._tokens) < 2:
            raise InputError(f"A split of {self.split.root} has under two tokens, so there is nothing to predict.")

    def mean_length(self) -> float:
        return self._tokenization.sequence_length

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        return _tokenize(self.split, self._tokenization)


# Every stage reads the splits anew, and in one process they share this pass.
@cached(LRUCache(3), key=lambda split, tokenization: (split.digest, *tokenization.files.values()))
def _tokenize(split: Split, tokenization: Tokenization) -> np.ndarray:
    tokenizer = tokenization.open_tokenizer(truncate=False)
    template = functools.cache(lambda: open_template(tokenization.files))
    texts = (template()(sample) if sample.role == CHAT else sample.texts[0] for sample in split.samples)
    pieces = (piece for text in texts for piece in _PIECE.findall(text) or [""])
    encoded = (tokenizer.encode(piece, add_special_tokens=False) for piece in pieces)
    return np.concatenate([np.array(text.ids, np.int32) for text in encoded])
