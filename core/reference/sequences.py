"""Speech models and encoder-decoders, through transformers' processors and `generate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slimgate.core.data.batch import IDS
from slimgate.core.data.dataset import Split
from slimgate.core.data.recordings import read_recording_file
from slimgate.core.models.libraries import hugging_face
from slimgate.core.reference.comparison import LibraryCheck, by_size
from slimgate.core.reference.differences import Difference, compare_answers, compare_outputs, compare_tokens
from slimgate.core.reference.served_path import Trace
from slimgate.core.reference.texts import characters
from slimgate.core.reference.transformers_models import folder_with, load_model, reference_tokenizer
from slimgate.core.serving import audio
from slimgate.core.serving.requests import Request
from slimgate.core.tasks.text_to_text import changed_settings

_RECORDINGS = 2
_LONGEST_FILE = 2**21  # This counts bytes. A longer recording would take minutes, and show no more.


class _SequenceCheck(LibraryCheck):
    # Where two tokens or two beams tie, rounding decides, and one text may rightly differ.
    fewest_differences = 2

    def _load_model(self, changes: dict[str, Any]) -> None:
        self._model, self._rules = load_model(self.subject), self.teacher.spec.portable_preprocessing()
        if generation := self._rules["generation"]:
            settings = self._model.generation_config
            if "max_length" in changes:
                settings.max_new_tokens = None
            settings.update(**changes, allow_custom_entries=True)
            if not (settings.max_length or settings.max_new_tokens):
                settings.max_new_tokens = min(generation["max_new_tokens"], (generation["positions"] or 10**6) - 1)

    def _compare_first_logits(self, trace: Trace, **source: torch.Tensor) -> None:
        """Compares the logits of the decoder's first call, which follows the encoder's."""
        first = trace.calls[1]
        logits = self._model(**source, decoder_input_ids=torch.from_numpy(first.inputs[IDS])).logits
        compare_outputs(first.outputs[0], logits.numpy(), self.subject.tolerance)


class TextToTextCheck(_SequenceCheck):
    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        for sample in by_size([x for x in split.samples if x.texts[0].strip()], characters):
            yield sample.name, {"text": sample.texts[0]}

    def load_library(self) -> str:
        self._prefix = self.teacher.spec.portable_preprocessing()["prefix"]
        self._load_model(changed_settings(self.source, self._prefix))
        self._tokenizer = reference_tokenizer(self.source)
        return "transformers' generate"

    def compare(self, trace: Trace) -> None:
        text = self._prefix + trace.request["text"].removeprefix(self._prefix)
        encoded = self._tokenizer(text, truncation=True, max_length=self._rules["max_length"], return_tensors="pt")
        compare_tokens(trace.calls[0].inputs[IDS], encoded[IDS].numpy())
        self._compare_first_logits(trace, input_ids=encoded[IDS])
        tokens = self._model.generate(input_ids=encoded[IDS], attention_mask=encoded["attention_mask"])[0]
        compare_answers(
            trace.answer["text"], self._tokenizer.decode(tokens, skip_special_tokens=True).strip(), "the text"
        )


class SpeechCheck(_SequenceCheck):
    """The library has no decoder of files of its own, so it gets the samples that slimgate's has read."""

    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        places = np.linspace(0, len(split.samples) - 1, 4 * _RECORDINGS).round().astype(int)
        contents = {x.name: read_recording_file(split.root, x.name) for x in map(split.samples.__getitem__, places)}
        names = sorted(contents, key=lambda name: len(contents[name]) > _LONGEST_FILE)
        for name in names[:_RECORDINGS]:
            yield name, {"audio": contents[name]}

    def load_library(self) -> str:
        self._load_model(dict(self.source.origin.generation))
        folder: Path = folder_with(self.source, "preprocessor_config.json", "processor_config.json")
        self._extractor = hugging_face.library().AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        self._tokenizer = reference_tokenizer(self.source)
        return "transformers' generate" if self._rules["generation"] else "transformers' model and processor"

    def compare(self, trace: Trace) -> None:
        rules = self._rules
        samples = audio.decode(trace.request["audio"], rules["sampling_rate"], rules["most_seconds"])
        options = {"sampling_rate": rules["sampling_rate"], "return_tensors": "pt"}
        with hugging_face.quietly():
            text = (
                self._ctc(trace, samples, options) if rules["kind"] == "ctc" else self._whisper(trace, samples, options)
            )
        compare_answers(trace.answer["text"], text.strip(), "the text")

    def _ctc(self, trace: Trace, samples: np.ndarray, options: dict[str, Any]) -> str:
        logits = self._model(self._extractor(samples, **options).input_values).logits
        compare_outputs(trace.calls[0].outputs[0], logits.numpy(), self.subject.tolerance)
        return self._tokenizer.decode(logits[0].argmax(1), clean_up_tokenization_spaces=False)

    def _whisper(self, trace: Trace, samples: np.ndarray, options: dict[str, Any]) -> str:
        is_long = len(samples) > self._extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = self._extractor(samples, **options, **whole).input_features
        window = features[..., : self._extractor.nb_max_frames]
        (ours,) = trace.calls[0].inputs.values()
        if not (error := np.abs(ours - window.transpose(1, 2).numpy()).max()) <= self.subject.tolerance:
            raise Difference("features", f"they differ by up to {error:.3g}")
        self._compare_first_logits(trace, input_features=window)
        # On one window, the library would go on after two timestamps in a row, even where it was asked for none.
        tokens = self._model.generate(features, return_timestamps=is_long, force_unique_generate_call=not is_long)[0]
        end = self._rules["generation"]["eos_token_ids"][0]
        return self._tokenizer.decode(tokens[tokens < end], skip_special_tokens=True)
