"""Speech recognition, by Whisper or by a model that is read with CTC."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slimgate.core.base.errors import InputError, needs_extra
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample
from slimgate.core.data.recordings import RecordingColumns, hash_recordings, list_recording_splits
from slimgate.core.data.sequences import SequenceRules
from slimgate.core.data.sources import Contents
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.libraries import generation_settings as settings
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.sequence_processors import ctc_fields, whisper_fields
from slimgate.core.models.source import TeacherSource
from slimgate.core.tasks.measured import Measure
from slimgate.core.tasks.plugin import TeacherOptions
from slimgate.core.tasks.writing import WritesText

_CTC_TYPES = ("wav2vec2", "hubert")
# The scripts that have no spaces: Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_FOREIGN_LETTERS = 0.003  # The share of letters beyond ASCII that English text may have.
_FAINT_NOISE = 1e-3


class SpeechRecognition(WritesText):
    keys = (*WritesText.keys, "data.max_damaged")
    columns, fewest = RecordingColumns, "three recordings that differ"
    usual_reported, usual_held_out = 300, 32

    @property
    def has_usual_divergence(self) -> bool:  # type: ignore[override]
        """With CTC, a symbol that moves to the next frame diverges a lot, and changes no word."""
        return not self._is_ctc

    @property
    def refit_repeats(self) -> int:  # type: ignore[override]
        """A cut of the convolutions changes every later layer's input, and the refit takes many rounds to settle."""
        return 4 if self._is_ctc else 1

    @property
    def untrained_divergence(self) -> float:  # type: ignore[override]
        """From so near a start, a few dozen steps only lead a CTC model away, even at a quarter of the rate."""
        return 0.2 if self._is_ctc else 0.0

    @property
    def _is_ctc(self) -> bool:
        return self.spec.architecture.name in _CTC_TYPES

    def recognises(self, model_type: str, saved_as: str) -> bool:
        if model_type == "whisper":
            return saved_as.endswith("ForConditionalGeneration")
        return model_type in _CTC_TYPES and saved_as.endswith("ForCTC")

    def class_name(self, model_type: str) -> str:
        return "AutoModelForCTC" if model_type in _CTC_TYPES else "AutoModelForSpeechSeq2Seq"

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        if listing.name not in ("whisper", *_CTC_TYPES):
            raise InputError(
                f"{repository} is a {listing.name}. For speech, slimgate knows Whisper, wav2vec2 and HuBERT."
            )
        whole = hugging_face.configuration(listing.name, listing.args).to_dict()
        if listing.name in _CTC_TYPES:
            return replace(listing, preprocessing={"rules": ctc_fields(repository, whole)})
        saved = settings.read_saved_settings(repository, config)
        return replace(listing, preprocessing={"rules": whisper_fields(repository, whole), "saved": saved})

    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        listed: dict[str, Any] = source.preprocessing
        fields, given = dict(listed["rules"]), listed.get("generation", {})
        if fields["kind"] == "whisper":
            settings.check_keys(given, ("language", "task"))
            config, chosen = (
                source.architecture.args | {"model_type": "whisper"},
                settings.overridden(listed["saved"], given),
            )
            fields["generation"] = settings.make_generation(chosen, config, fields["max_length"])
            fields["prompt"] = settings.make_whisper_prompt(chosen, config)
        elif given:
            raise InputError("model.generation has no effect on a model that is read with CTC.")
        return self.build_teacher(source, SequenceRules(**fields), options.seed), False

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_recording_splits(path, columns)

    def hash_samples(self, root: str, samples: list[Sample], max_damaged: float) -> Contents:
        return hash_recordings(root, samples, max_damaged)

    def measure_texts(self, texts: list[str], references: list[str]) -> list[Measure]:
        """Limits are on a score in which more is better, so the word accuracy leads: 100 less the WER."""
        with needs_extra("transformers"):
            import jiwer

        normalise, counts = self._normaliser(references), []
        for text, reference in zip(texts, references, strict=True):
            found = jiwer.process_words(normalise(reference), normalise(text))
            words = found.hits + found.substitutions + found.deletions
            counts.append((found.substitutions + found.deletions + found.insertions, words))
        errors = Measure.of_counts("WER", counts)
        return [Measure("word accuracy", errors.items, lambda items: 1 - errors.reduce(items)), errors]

    def _normaliser(self, references: list[str]) -> Callable[[str], str]:
        """Whisper's, as published results use it. In a script without spaces, each character counts as a word."""
        with needs_extra("transformers"):
            from whisper_normalizer.basic import BasicTextNormalizer
            from whisper_normalizer.english import EnglishTextNormalizer

        rules: Any = self.spec.preprocessing
        letters = [character for character in "".join(references) if character.isalpha()]
        # A recording or two may be taken for another language, so the commonest one decides.
        may_be_english = rules.languages[:1] in ([], ["en"]) or rules.prompt.translates
        if may_be_english and sum(not letter.isascii() for letter in letters) <= _FOREIGN_LETTERS * len(letters):
            return EnglishTextNormalizer()
        is_unspaced = 2 * len(_UNSPACED.findall("".join(letters))) > len(letters)
        return BasicTextNormalizer(split_letters=is_unspaced, preserve_marks=True)

    def unusual_sources(self, usual: list[np.ndarray]) -> list[np.ndarray]:
        """Silence, faint noise, and speech that fills one window and a half."""
        rules: Any = self.spec.preprocessing
        if rules.kind == "ctc":  # It has one symbol for each frame, and so always ends.
            return []
        window = rules.window_frames * rules.hop_length
        noise = _FAINT_NOISE * np.random.default_rng(0).standard_normal(window // 6, np.float32)
        return [np.zeros(window // 10, np.float32), noise, np.resize(np.concatenate(usual), 3 * window // 2)]
