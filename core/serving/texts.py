"""From texts to tokens."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

MOST_CHARACTERS, _SPARE_TOKENS = 100, 8  # For a token, on average.


class Encoder:
    def __init__(self, definition: str, rules: Mapping[str, Any]) -> None:
        """Takes the content of tokenizer.json, and the manifest's preprocessing."""
        self._definition, self._rules, self.length = definition, rules, rules["sequence_length"]

    @cached_property
    def uncut(self) -> Any:
        (tokenizer := self._open()).no_truncation()
        return tokenizer

    @cached_property
    def cut(self) -> Any:
        (tokenizer := self._open()).enable_truncation(self.length - max(self._rules.get("prompt_lengths") or [0]))
        return tokenizer

    def _open(self) -> Any:
        from tokenizers import Tokenizer

        (tokenizer := Tokenizer.from_str(self._definition)).no_padding()
        if self._rules.get("padded"):
            tokenizer.enable_padding(pad_id=self._rules["pad_id"], length=self.length)
        return tokenizer

    def encode(self, texts: Sequence[str]) -> Any:
        """One text, or a pair."""
        return self.cut.encode(*self.shortened(texts))

    def shortened(self, texts: Sequence[str]) -> list[str]:
        """With the same tokens after the cut. The tokenizer would build every window, and for a pair every two."""
        starts = [text[: MOST_CHARACTERS * self.length] for text in texts]
        if len(starts) == 1 or max(map(len, starts)) <= 2 * self.length:
            return starts
        offsets = [self.uncut.encode(text, add_special_tokens=False).offsets for text in starts]
        # Of a pair that is cut evenly, the longer one gets the odd token.
        ends = [self.length + _SPARE_TOKENS * (1 + (len(x) > min(map(len, offsets)))) for x in offsets]
        return [text[: x[end][0]] if len(x) > end else text for text, x, end in zip(starts, offsets, ends, strict=True)]
