"""Whisper's request: its window, its language, its timestamps, and recordings that are longer than a window."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from slimgate.core.serving import audio
from slimgate.core.serving.graphs import ENCODER, Decoding
from slimgate.core.serving.search import Constraints, Found, log_softmax, search
from slimgate.core.serving.sequence_models import SequenceModel, Written

FRAMES_PER_POSITION = 2
# An encoder that has this key in its metadata holds a summary of the silence after the speech. It needs only the
# speech and so many more positions, but no fewer than the second number.
WINDOW_MARGIN, SHORTEST_WINDOW = "slimgate.window_margin", "slimgate.shortest_window"


def opening_tokens(prompt: Mapping[str, Any], start: int, language: str | None, timestamps: bool) -> list[int]:
    """`prompt` is the manifest's. A model for English alone has neither languages nor tasks."""
    tokens = [start, prompt["languages"].get(language), prompt["task_token"]]
    tokens.append(None if timestamps else prompt["no_timestamps_token"])
    return [token for token in tokens if token is not None]


def likeliest_language(prompt: Mapping[str, Any], first_logits: np.ndarray) -> str:
    return max(prompt["languages"], key=lambda code: first_logits[prompt["languages"][code]])


def constraints_for(rules: Mapping[str, Any], language: str | None, timestamps: bool) -> Constraints:
    settings, prompt = rules["generation"], rules["prompt"]
    opening = opening_tokens(prompt, settings["decoder_start_token_id"], language, timestamps)
    further = partial(_keep_timestamps_in_order, prompt, settings["eos_token_ids"][0]) if timestamps else None
    return Constraints(settings, opening, further)


def _keep_timestamps_in_order(prompt: Mapping[str, Any], end: int, scores: np.ndarray, new: list[int]) -> None:
    """Each segment stands between two timestamps, and those never go back."""
    first = prompt["no_timestamps_token"] + 1
    scores[first - 1] = -np.inf
    if not new:
        scores[:first] = -np.inf
        if (latest := prompt["max_initial_timestamp_index"]) is not None:
            scores[first + latest + 1 :] = -np.inf
        return

    has_closed_segment = new[-1] >= first and len(new) > 1 and new[-2] < first
    if has_closed_segment:
        scores[:end] = -np.inf
    elif new[-1] >= first:
        scores[first:] = -np.inf
    last = max(new)
    scores[first : last if has_closed_segment else last + 1] = -np.inf

    # The chance of a timestamp is spread over many tokens, so they count together.
    chances = np.exp(log_softmax(scores))
    if chances[first:].sum() > chances[:first].max():
        scores[:first] = -np.inf


class Whisper(SequenceModel):
    def write(
        self, source: np.ndarray, steps: int | None = None, language: str | None = None, timestamps: bool = False
    ) -> Written:
        rules = self.rules
        features, sounding = audio.log_mel(source, rules), math.ceil(len(source) / rules["hop_length"])
        is_long = len(features) > rules["window_frames"]
        decoding = Decoding.of(self.graphs, self._window(features, sounding))
        if language and rules["prompt"]["task_token"] is None:  # The library then names the task too.
            rules = {**rules, "prompt": rules["prompt"] | {"task_token": rules["prompt"]["transcribe_token"]}}
        language = language or rules["prompt"]["language"] or self._detect_language(decoding)

        # The shortlist was fitted and scored on the languages of the data, and without timestamps.
        is_covered = language in rules["languages"] or not rules["prompt"]["languages"] or steps is not None
        whole_head = timestamps or is_long or not is_covered
        constraints = replace(constraints_for(rules, language, timestamps or is_long), settings=self.settings(steps))
        found = search(decoding.afresh(whole_head), constraints)

        def logits_along(tokens: list[int]) -> np.ndarray:
            return decoding.afresh(whole_head).read_along(tokens, len(constraints.opening))

        text = self._spell_words(found.tokens).strip() if steps is None else ""
        first = Written(text, constraints.opening + found.tokens, found.steps, found.has_ended, logits_along, language)
        if not (timestamps or is_long):
            return first
        if steps is not None:  # Noise has no true timestamps, so a timed request goes on by whole windows.
            for offset in range(rules["window_frames"], len(features), rules["window_frames"]):
                self._search_window(features[offset:], constraints)
            return first
        return self._in_segments(first, found, features[:sounding], constraints)

    def _window(self, features: np.ndarray, sounding: int) -> np.ndarray:
        frames, notes = self.rules["window_frames"], self.graphs[ENCODER].get_modelmeta().custom_metadata_map
        if WINDOW_MARGIN in notes:
            positions = math.ceil(sounding / FRAMES_PER_POSITION) + int(notes[WINDOW_MARGIN])
            frames = min(frames, FRAMES_PER_POSITION * max(positions, int(notes[SHORTEST_WINDOW])))
        return features[:frames]

    def _detect_language(self, decoding: Decoding) -> str | None:
        if not self.rules["prompt"]["languages"]:
            return None
        start = np.array([[self.rules["generation"]["decoder_start_token_id"]]])
        return likeliest_language(self.rules["prompt"], decoding.afresh(whole_head=True).read(start)[0, -1])

    def _in_segments(self, first: Written, found: Found, features: np.ndarray, constraints: Constraints) -> Written:
        """Each further window begins where the last whole segment of the one before has ended."""
        window, seconds_per_frame = self.rules["window_frames"], self.rules["hop_length"] / self.rules["sampling_rate"]
        segments, offset, has_ended = [], 0, True
        while True:
            spans, read = self._split(found.tokens, min(window, len(features) - offset))
            for start, end, tokens in spans:
                start, end = (round((offset + frame) * seconds_per_frame, 2) for frame in (start, end))
                segments.append({"start": start, "end": end, "text": self._spell_words(tokens)})
            offset, has_ended = offset + read, has_ended and found.has_ended
            if offset >= len(features):
                break
            found = self._search_window(features[offset:], constraints)
        text = "".join(str(segment["text"]) for segment in segments).strip()
        return replace(first, text=text, has_ended=has_ended, segments=segments)

    def _search_window(self, features: np.ndarray, constraints: Constraints) -> Found:
        """The library fills the last window with zeros, which are not the features of silence."""
        window = self.rules["window_frames"]
        filled = np.pad(features[:window], [(0, max(0, window - len(features))), (0, 0)])
        return search(Decoding.of(self.graphs, filled).afresh(whole_head=True), constraints)

    def _split(self, tokens: list[int], frames: int) -> tuple[list[tuple[int, int, list[int]]], int]:
        """A window's segments, each with its first and last frame, and how many of its `frames` they settle."""
        zero = self.rules["prompt"]["no_timestamps_token"] + 1

        def frame(token: int) -> int:
            return FRAMES_PER_POSITION * (token - zero)

        borders = [at for at in range(1, len(tokens)) if min(tokens[at - 1], tokens[at]) >= zero]
        if not borders:
            last = max(tokens, default=zero)
            return [(0, frame(last) if last > zero else frames, tokens)], frames
        # A lone timestamp at the end says that no speech follows. Otherwise the last segment is unfinished.
        is_complete = tokens[-1] >= zero > tokens[-2]
        ends = [*borders, len(tokens)] if is_complete else borders
        parts = [tokens[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        spans = [(frame(part[0]), frame(part[-1]), part) for part in parts]
        return spans, frames if is_complete else spans[-1][1]

    def _spell_words(self, tokens: list[int]) -> str:
        """Timestamps, and all other special tokens, come after the one that ends a text."""
        end = self.rules["generation"]["eos_token_ids"][0]
        return self.spell([token for token in tokens if token < end])
