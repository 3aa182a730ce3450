"""From texts to tokens."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from slimgate.core.serving.requests import BadRequest

MOST_CHARACTERS = 100  # A token may have so many on average.
_SPARE_TOKENS = 8


class TextTokenizer:
    def __init__(self, definition: str, rules: Mapping[str, Any]) -> None:
        """Takes the content of tokenizer.json, and the manifest's preprocessing."""
        self._definition, self._rules = definition, rules
        # A manifest that names no limit is of a model that was scored and served at the length that was timed.
        self.length = rules.get("max_length") or rules["sequence_length"]
        self._side = rules.get("truncation_side", "right")
        self._cutting: dict[int, Any] = {}

    @cached_property
    def uncut(self) -> Any:
        tokenizer = self._open()
        tokenizer.no_truncation()
        return tokenizer

    @property
    def cut(self) -> Any:
        return self._cutting_at(self.length)

    def _cutting_at(self, length: int) -> Any:
        if length not in self._cutting:
            tokenizer = self._open()
            tokenizer.enable_truncation(length, direction=self._side)
            self._cutting[length] = tokenizer
        return self._cutting[length]

    def _open(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self._definition)
        if tokenizer.get_vocab_size() > self._rules["vocabulary_size"]:
            # Some special tokens have no row in the model. A text that spells one is read as plain text.
            definition = json.loads(self._definition)
            known = [token for token in definition["added_tokens"] if token["id"] < self._rules["vocabulary_size"]]
            tokenizer = Tokenizer.from_str(json.dumps(definition | {"added_tokens": known}))
        tokenizer.no_padding()
        if self._rules.get("padded"):
            tokenizer.enable_padding(pad_id=self._rules["pad_id"], length=self.length)
        return tokenizer

    def encode(self, texts: Sequence[str], room: int = 0) -> Any:
        """Encodes one text or a pair, and leaves `room` for so many more tokens."""
        encoded = self._cutting_at(self.length - room).encode(*self.shortened(texts))
        if (most := self._rules.get("refused_beyond")) and len(encoded) > most:
            raise BadRequest(f"it has over {most:,} tokens, and only a run with model.max_length allows more")
        return encoded

    def is_cut(self, texts: Sequence[str], encoded: Any) -> bool:
        """Whether `encode` has left out a part of these texts."""
        return bool(encoded.overflowing) or max(map(len, texts)) > MOST_CHARACTERS * self.length

    def shortened(self, texts: Sequence[str]) -> list[str]:
        """Drops most of what truncation would. The tokenizer would build every window, and for a pair every two."""
        most = MOST_CHARACTERS * self.length
        texts = [text[-most:] if self._side == "left" else text[:most] for text in texts]
        if len(texts) == 1 or max(map(len, texts)) <= 2 * self.length:
            return texts
        offsets = [self.uncut.encode(text, add_special_tokens=False).offsets for text in texts]
        shorter = min(map(len, offsets))
        shortened = []
        for text, places in zip(texts, offsets, strict=True):
            # Of a pair that is cut evenly the longer text gets the odd token, so it must stay the longer one.
            kept = self.length + (2 * _SPARE_TOKENS if len(places) > shorter else _SPARE_TOKENS)
            if len(places) > kept:
                text = text[places[-kept][0] :] if self._side == "left" else text[: places[kept][0]]
            shortened.append(text)
        return shortened
