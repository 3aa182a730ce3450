"""What one request is for a model that writes a text from a text or a recording.

A server, the timer and the scoring all make their requests through these classes.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from slimgate.core.serving import audio
from slimgate.core.serving.graphs import MAIN, Decoding, Graphs
from slimgate.core.serving.search import Constraints, search
from slimgate.core.serving.texts import TextTokenizer

SOURCE, STEPS = "source", "steps"  # The two arrays of a timed request.
# Some tokenizers take the space before these away.
_CLINGING = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")


@dataclass(frozen=True)
class Written:
    text: str
    tokens: list[int]  # What the decoder has read. Of a long recording, only for its first window.
    steps: int
    has_ended: bool
    # The logits that this model gives for this source along any tokens, with a row for each prediction.
    logits_along: Callable[[list[int]], np.ndarray]
    language: str | None = None
    segments: list[dict[str, Any]] = field(default_factory=list)


class SequenceModel(ABC):
    def __init__(self, rules: Mapping[str, Any], files: Mapping[str, str], graphs: Graphs) -> None:
        """`rules` are the manifest's preprocessing, and `files` those of the tokenizer."""
        self.rules, self._files, self.graphs = rules, files, graphs

    @abstractmethod
    def write(self, source: np.ndarray, steps: int | None = None) -> Written:
        """`source` holds tokens or samples. With `steps` the decoder takes just so many, and no text is spelled out."""

    @cached_property
    def encoder(self) -> TextTokenizer:
        return TextTokenizer(self._files["tokenizer.json"], self.rules)

    def settings(self, steps: int | None) -> Mapping[str, Any]:
        lasting = {} if steps is None else {"min_new_tokens": steps, "max_new_tokens": steps}
        return self.rules["generation"] | lasting

    def spell(self, tokens: list[int]) -> str:
        text = self.encoder.uncut.decode(tokens, skip_special_tokens=True)
        if self.rules["cleans_spaces"]:
            text = text.replace(" ' ", "'")
            for ending in _CLINGING:
                text = text.replace(f" {ending}", ending)
        return text


class TextToText(SequenceModel):
    def read(self, text: str) -> tuple[np.ndarray, bool]:
        """Its tokens after those of the prefix, and whether some had to be left out."""
        prefix = self.rules["prefix"]
        texts = [text if text.startswith(prefix) else prefix + text]
        encoded = self.encoder.encode(texts)
        return np.array(encoded.ids, np.int64), self.encoder.is_cut(texts, encoded)

    def write(self, source: np.ndarray, steps: int | None = None) -> Written:
        decoding, settings = Decoding.of(self.graphs, source), self.settings(steps)
        opening = [settings["decoder_start_token_id"]]
        found = search(decoding, Constraints(settings, opening))
        return Written(
            self.spell(found.tokens).strip() if steps is None else "",
            opening + found.tokens,
            found.steps,
            found.has_ended,
            lambda tokens: decoding.afresh().read_along(tokens, 1),
        )


class Ctc(SequenceModel):
    """It gives a symbol for each frame, in one call."""

    def write(self, source: np.ndarray, steps: int | None = None) -> Written:
        samples = audio.standardised(source) if self.rules["standardises"] else source
        samples = np.pad(samples, (0, max(0, self.rules["fewest_samples"] - len(samples))))
        logits = self.graphs[MAIN].run(None, {"input_values": samples[None]})[0][0]
        # Repeats are one symbol, unless a blank parts them. The blank is spelled as nothing.
        symbols = [self.rules["symbols"][token] for token, _ in itertools.groupby(logits.argmax(1).tolist())]
        return Written("".join(symbols).strip(), [], 1, True, lambda _: logits)
