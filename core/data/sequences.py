"""The rules and the inputs of the models that write a text from a text or a recording."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from slimgate.core.base.record import Record
from slimgate.core.data.batch import Inputs
from slimgate.core.serving.sequence_models import SOURCE, STEPS
from slimgate.core.serving.whisper import FRAMES_PER_POSITION

_SOURCE, _WRITTEN, _WRITTEN_MASK, _SOURCE_MASK = "source", "decoder_input_ids", "decoder_mask", "source_mask"
_USUAL_SECONDS, _USUAL_TOKENS = 10, 32  # A request is so long where no data says otherwise.
_CHECKED_FRAMES, _CHECKED_TOKENS = 40, 7


class Generation(Record):
    """The settings of transformers' `generate` that a server follows."""

    decoder_start_token_id: int
    eos_token_ids: list[int]
    max_new_tokens: PositiveInt
    min_new_tokens: NonNegativeInt = 0
    positions: int | None = None  # The most tokens that the decoder can read.
    num_beams: PositiveInt = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    repetition_penalty: PositiveFloat = 1.0
    no_repeat_ngram_size: NonNegativeInt = 0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    renormalize_logits: bool = False


class WhisperPrompt(Record):
    """The tokens with which Whisper's text opens."""

    languages: dict[str, int]  # This maps a language's code to its token.
    language: str | None  # With None, each recording's is detected.
    task_token: int | None
    transcribe_token: int | None
    translates: bool  # Into English.
    no_timestamps_token: int
    max_initial_timestamp_index: int | None


class RequestSize(NamedTuple):
    source: int  # This counts tokens, or the samples of a recording.
    steps: int  # The decoder is called so many times.


class SequenceRules(Record):
    size_key: ClassVar = None

    kind: Literal["text", "whisper", "ctc"]
    vocabulary_size: int
    # These are the tokenizer's files. In a bundle these stand beside the manifest, not in it.
    files: dict[str, str] = {}
    generation: Generation | None = None
    cleans_spaces: bool = False  # Whether the tokenizer takes away the space before punctuation.
    lengths: list[RequestSize] = []  # The requests that are timed, in rising order.
    # These are for texts.
    prefix: str = ""
    max_length: int = 0  # The most tokens that are read.
    # These are for recordings.
    sampling_rate: int = 0
    hop_length: int = 0  # The samples from one frame to the next.
    most_seconds: float = 0
    # These are for Whisper.
    n_fft: int = 0
    mel_bins: int = 0
    window_frames: int = 0
    prompt: WhisperPrompt | None = None
    languages: list[str] = []  # Those in which the teacher has answered the held-out data.
    # These are for CTC models.
    standardises: bool = False
    fewest_samples: int = 0  # That make a frame.
    symbols: list[str] = []  # The text of each output.

    @property
    def timed_sizes(self) -> list[RequestSize]:
        if self.lengths or not self.generation:
            return self.lengths or [RequestSize(_USUAL_SECONDS * self.sampling_rate, 1)]
        longest = self.max_length if self.kind == "text" else self.window_frames * self.hop_length
        source = _USUAL_TOKENS if self.kind == "text" else _USUAL_SECONDS * self.sampling_rate
        return [RequestSize(min(source, longest), min(_USUAL_TOKENS, self.generation.max_new_tokens))]

    @property
    def usual_size(self) -> RequestSize:
        return self.timed_sizes[len(self.timed_sizes) // 2]

    @property
    def shape(self) -> tuple[int, int]:
        """The encoder's positions in a usual request, and the decoder's steps."""
        source, steps = self.usual_size
        if self.kind == "whisper":
            return self.window_frames // FRAMES_PER_POSITION, steps
        return source if self.kind == "text" else max(1, source // self.hop_length), steps

    def lengths_in_words(self) -> str:
        first, last = self.timed_sizes[0], self.timed_sizes[-1]
        if self.kind == "text":
            sources = f"{first.source} to {last.source} tokens"
        else:
            sources = f"{first.source / self.sampling_rate:.1f} to {last.source / self.sampling_rate:.1f} s"
        return sources if self.kind == "ctc" else f"{sources}, in {first.steps} to {last.steps} decoding steps"

    def request(self, size: RequestSize) -> dict[str, np.ndarray]:
        """One that is timed. Its time depends only on its size, so its source is random."""
        rng = np.random.default_rng(0)
        if self.kind == "text":
            return {SOURCE: rng.integers(self.vocabulary_size, size=size.source), STEPS: np.array(size.steps)}
        return {SOURCE: rng.uniform(-0.1, 0.1, size.source).astype(np.float32), STEPS: np.array(size.steps)}

    def example(self, batch_size: int, ragged: bool = False) -> Inputs:
        """Random inputs of a usual request's size or, for checks, short ones of uneven lengths."""
        generator, (source, steps) = torch.Generator().manual_seed(0), self.usual_size
        if self.kind == "ctc":
            samples = self.fewest_samples + (_CHECKED_FRAMES * self.hop_length if ragged else source)
            return Waveforms({"input_values": torch.randn(batch_size, samples, generator=generator)})

        def random_tokens(usual: int) -> list[torch.Tensor]:
            lengths = [max(2, _CHECKED_TOKENS - 2 * row) if ragged else usual for row in range(batch_size)]
            return [torch.randint(self.vocabulary_size, [length], generator=generator) for length in lengths]

        if self.kind == "text":
            return SourcesAndTexts.of(random_tokens(source), random_tokens(steps))
        frames = min(_CHECKED_FRAMES, self.window_frames) if ragged else self.window_frames
        features = torch.randn(batch_size, frames, self.mel_bins, generator=generator)
        return SourcesAndTexts.of(list(features), random_tokens(steps))


class Waveforms(Inputs):
    """Pieces of one length. Every frame is a prediction."""

    def predicting(self, activation: torch.Tensor) -> torch.Tensor:
        return activation.flatten(0, 1)


@dataclass(frozen=True)
class SourcesAndTexts(Inputs):
    """What an encoder reads, and the tokens along which its decoder is led. Each of those is a prediction.

    The two sides have their own masks, and are never padded to one length. So an activation shows which it is of.
    """

    @classmethod
    def of(cls, sources: Sequence[torch.Tensor], texts: Sequence[torch.Tensor]) -> "SourcesAndTexts":
        """The sources are tokens, or spectrograms of one length."""
        source, written = pad_sequence(list(sources), batch_first=True), pad_sequence(list(texts), batch_first=True)
        while written.shape[1] in (source.shape[1], source.shape[1] // FRAMES_PER_POSITION):
            written = functional.pad(written, (0, 1))
        tensors = {_SOURCE: source, _WRITTEN: written, _WRITTEN_MASK: _mask(texts, written)}
        return cls(tensors if source.is_floating_point() else tensors | {_SOURCE_MASK: _mask(sources, source)})

    def __getitem__(self, samples: slice) -> "SourcesAndTexts":
        return self.changed(lambda tensor: tensor[samples])

    @property
    def mask(self) -> torch.Tensor:
        return self.tensors[_WRITTEN_MASK].bool()

    @property
    def masks(self) -> list[torch.Tensor]:
        return [self.tensors[name].bool() for name in (_WRITTEN_MASK, _SOURCE_MASK) if name in self.tensors]

    def mask_of(self, activation: torch.Tensor) -> torch.Tensor | None:
        return next((mask for mask in self.masks if mask.shape[1] == activation.shape[1]), None)

    def predicting(self, activation: torch.Tensor) -> torch.Tensor:
        return activation[self.mask.to(activation.device)]

    def unpadded(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The source and the text of each sample."""
        sources, masks = list(self.tensors[_SOURCE]), self.masks
        if _SOURCE_MASK in self.tensors:
            sources = [source[mask] for source, mask in zip(sources, masks[1], strict=True)]
        texts = [text[mask] for text, mask in zip(self.tensors[_WRITTEN], masks[0], strict=True)]
        return list(zip(sources, texts, strict=True))


def _mask(rows: Sequence[torch.Tensor], padded: torch.Tensor) -> torch.Tensor:
    lengths = torch.tensor([len(row) for row in rows], device=padded.device)
    return (torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]).long()
