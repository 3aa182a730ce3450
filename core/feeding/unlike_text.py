"""Made-up text that is unlike the training text, so that a student keeps what its teacher knows of other subjects.

A passage has the common words of the training text in their usual order. Its other words come from all over the
teacher's vocabulary, most of them from near a topic. Such text needs no download, and suits every language.
"""

import math
import re
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slimgate.core.data.batch import Inputs
from slimgate.core.data.tokens import TextReader, Tokenization

_SHORTEST, _LONGEST = 8, 512  # Both count tokens.
_TEMPLATE_TEXTS, _TEMPLATE_CHARACTERS = 500, 2000
_COMMON_TOKENS = 50
_TOPIC_TOKENS = 100
_KEPT, _ON_TOPIC = 0.7, 0.6  # The share of the common tokens that stay, and that of the others that are on the topic.
_PLACEHOLDER = re.compile(r"\[.+\]|<.+>")  # Such as [unused7], on which no model was trained.


def varied_texts() -> list[str]:
    """Model-written English on many subjects. It only judges a student, and nothing is trained on it."""
    return Path(__file__).with_name("varied_texts.txt").read_text(encoding="utf-8").splitlines()


class UnlikeText:
    def __init__(self, reader: TextReader, tokenization: Tokenization, embeddings: torch.Tensor) -> None:
        """`reader` has the training text, and `embeddings` the teacher's vector for each token."""
        self._reader, self._tokenization, self._embeddings = reader, tokenization, embeddings.detach()
        self._tokenizer = tokenization.bare_tokenizer()
        samples = [reader.split.samples[index] for index in reader.spread(_TEMPLATE_TEXTS)]
        self._texts = [" ".join(sample.texts)[:_TEMPLATE_CHARACTERS] for sample in samples]

    def batch(self, tokens: int, rng: np.random.Generator) -> Inputs:
        """Gives about so many tokens, in texts of one length. Short and long lengths come equally often."""
        longest = min(_LONGEST, self._tokenization.longest_served)
        length = round(math.exp(rng.uniform(math.log(min(_SHORTEST, longest)), math.log(longest))))
        tokenization = self._tokenization
        width = tokenization.limit if tokenization.padded else length + max(tokenization.prompt_lengths, default=0)
        return self.texts(max(1, round(tokens / width)), length, rng)

    def texts(self, count: int, length: int, rng: np.random.Generator) -> Inputs:
        """Gives single texts or pairs, as the training text has them. The two of a pair share their topic."""
        frame = self._frame
        room = max(frame.n_sequences, length - frame.sequence_ids.count(None))
        first = min(max(1, room // 4), 16) if frame.n_sequences > 1 else room
        lengths = [first, room - first]
        all_ids, all_types = [], []
        for topic in self._topics(count, rng):
            ids: list[int] = []
            types: list[int] = []
            for token, kind, sequence in zip(frame.ids, frame.type_ids, frame.sequence_ids, strict=True):
                part = [token] if sequence is None else self._passage(lengths[sequence], topic, rng)
                ids += part
                types += [kind] * len(part)
            all_ids.append(ids)
            all_types.append(types)
        return self._reader.inputs_of(all_ids, all_types)

    def _passage(self, length: int, topic: np.ndarray, rng: np.random.Generator) -> list[int]:
        template, is_common = self._template
        places = (rng.integers(len(template)) + np.arange(length)) % len(template)
        on_topic = rng.random(length) < _ON_TOPIC
        others = np.where(on_topic, rng.choice(topic, length), rng.choice(self._vocabulary, length))
        return np.where(is_common[places] & (rng.random(length) < _KEPT), template[places], others).tolist()

    def _topics(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A topic is a random token with those whose vectors are nearest to it."""
        centre, norms = self._centre_and_norms
        drawn = self._embeddings[rng.choice(self._vocabulary, count)] - centre
        similarities = (drawn @ self._embeddings.T - (drawn @ centre)[:, None]) / norms
        nearest = similarities[:, self._vocabulary].topk(min(_TOPIC_TOKENS, len(self._vocabulary))).indices
        return self._vocabulary[nearest.numpy()]

    @cached_property
    def _centre_and_norms(self) -> tuple[torch.Tensor, torch.Tensor]:
        centre = self._embeddings.mean(0)
        return centre, torch.cdist(centre[None], self._embeddings)[0].clamp_min(1e-12)

    @cached_property
    def _frame(self) -> Any:
        """The special tokens around a text or a pair, with one token in the place of each text."""
        # The tokenizer keeps all that it cuts off, and pairs each piece with each, so this text must be short.
        word = self._tokenizer.encode(self._texts[0].strip()[:8], add_special_tokens=False)
        word.truncate(1)
        return self._tokenizer.post_process(word, word if self._reader.reads_pairs else None)

    @cached_property
    def _vocabulary(self) -> np.ndarray:
        vocabulary = self._tokenizer.get_vocab(with_added_tokens=False)
        return np.array(sorted(number for token, number in vocabulary.items() if not _PLACEHOLDER.fullmatch(token)))

    @cached_property
    def _template(self) -> tuple[np.ndarray, np.ndarray]:
        """Some training text as one run of tokens, and which of those are common ones."""
        encoded = self._tokenizer.encode_batch(self._texts, add_special_tokens=False)
        tokens = np.concatenate([text.ids for text in encoded]).astype(int)
        common = [token for token, _ in Counter(tokens.tolist()).most_common(_COMMON_TOKENS)]
        return tokens, np.isin(tokens, common)
