"""Read the sources of a model that writes text, and lead its decoder along what its teacher writes for them."""

import statistics
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache, cached

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.batch import Batch, Reader
from slimgate.core.data.dataset import Split
from slimgate.core.data.recordings import open_recording, recording_seconds
from slimgate.core.data.sequences import SequenceRules, SourcesAndTexts, Waveforms
from slimgate.core.models.bundle import Bundle
from slimgate.core.serving import audio, whisper
from slimgate.core.serving.search import Constraints
from slimgate.core.serving.sequence_models import TextToText

_MOST_LED_TOKENS = 160
_MEASURED_TEXTS = 2000
_CTC_SECONDS = 3  # A training piece is so long. A frame's symbol depends on little more than its word.
_TIMESTAMPS_EVERY, _SILENCE_EVERY = 4, 40  # One in so many of Whisper's samples has timestamps, or is silent.

# It takes a place in the batch and its first logits, which show its language, and gives its text's constraints.
ConstraintsOf = Callable[[int, np.ndarray], Constraints]


class SourceReader(Reader):
    most_held_out: int  # This limits the stages that judge in PyTorch.

    def __init__(self, split: Split, rules: SequenceRules, device: torch.device, teacher: Bundle | None) -> None:
        """Without a `teacher` it gives sources, but no batches."""
        super().__init__(split, [], device)
        self.rules, self._teacher = rules, teacher

    @abstractmethod
    def source(self, index: int) -> np.ndarray:
        """The tokens or samples that a request is made of."""

    def spread(self, most: int | None) -> list[int]:
        return super().spread(min(most or len(self), self.most_held_out) if self._teacher else most)


class _LedReader(SourceReader):
    @abstractmethod
    def _encoder_input(self, index: int) -> torch.Tensor: ...

    @abstractmethod
    def _constraints(self, index: int, first_logits: np.ndarray) -> Constraints: ...

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        sources, known = {index: self._encoder_input(index) for index in indices}, self._known_texts
        if new := [index for index in sources if index not in known]:
            assert self.rules.generation is not None
            texts = write_greedily(
                self._model,
                [sources[index] for index in new],
                self.rules.generation.decoder_start_token_id,
                lambda row, logits: self._constraints(new[row], logits),
            )
            known.update(zip(new, texts, strict=True))
        inputs = SourcesAndTexts.of([sources[x] for x in indices], [torch.tensor(known[x]) for x in indices])
        return Batch(inputs.to(self.device), None)

    @cached_property
    def _known_texts(self) -> dict[int, list[int]]:
        assert self._teacher is not None
        return _texts_of(self._teacher.digest, self.split.digest)

    @cached_property
    def _model(self) -> Any:
        assert self._teacher is not None
        return self._teacher.model if self.device.type == "cpu" else self._teacher.working_copy(self.device)


@cached(LRUCache(4))
def _texts_of(teacher: str, split: str) -> dict[int, list[int]]:
    """Gives the teacher's texts so far, by sample.

    Every stage reads the splits anew, and in one process they share what the teacher has written.
    """
    return {}


@torch.no_grad()
def write_greedily(
    model: Any, sources: list[torch.Tensor], start: int, constraints_of: ConstraintsOf
) -> list[list[int]]:
    """The tokens that the decoder reads for each source: from its opening, and without the one that ends it."""
    device, texts = model.head.weight.device, [[start] for _ in sources]
    source, _, _, *mask = SourcesAndTexts.of(sources, [torch.tensor(text) for text in texts]).to(device)
    context, constraints = model.encode(source, *mask), {}
    context.cache, writing = {}, set(range(len(sources)))
    for position in range(_MOST_LED_TOKENS):
        last = torch.tensor([text[-1:] for text in texts], device=device)
        logits = model.head(model.decode(last, context, position))[:, 0].float().cpu().numpy()
        for row in sorted(writing):
            if row not in constraints:
                constraints[row] = constraints_of(row, logits[row])
            if (token := _next_token(texts[row], logits[row], constraints[row])) is None:
                writing.remove(row)
            else:
                texts[row].append(token)
        if not writing:
            break
    return texts


def _next_token(text: list[int], logits: np.ndarray, constraints: Constraints) -> int | None:
    """Gives the next token, or None at the text's end."""
    opening = constraints.opening
    if len(text) < len(opening):
        return opening[len(text)]
    new = text[len(opening) :]
    constraints.apply(logits, new)
    token = int(logits.argmax())
    return None if token in constraints.settings["eos_token_ids"] or len(new) + 1 >= constraints.most_tokens else token


class _Texts(_LedReader):
    most_held_out = 256

    @cached_property
    def _served(self) -> TextToText:
        return TextToText(self.rules.model_dump(exclude={"files"}), self.rules.files, {})

    def source(self, index: int) -> np.ndarray:
        return self._served.read(self.split.samples[index].texts[0])[0]

    def _encoder_input(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.source(index))

    def _constraints(self, index: int, first_logits: np.ndarray) -> Constraints:
        settings = self._served.rules["generation"]
        return Constraints(settings, [settings["decoder_start_token_id"]])

    def check(self) -> None:
        texts = [self.split.samples[index].texts[0] for index in self.spread(_MEASURED_TEXTS)]
        if cut := sum(self._served.read(text)[1] for text in texts):
            limit = self.rules.max_length
            log.warning("%d of %d texts that were measured are cut to the model's %d tokens.", cut, len(texts), limit)

    def mean_length(self) -> float:
        """Gives the mean length of a source and its text together.

        The text is not yet known, and is taken to be as long.
        """
        return 2 * statistics.fmean(len(self.source(index)) for index in self.spread(_MEASURED_TEXTS))

    def shuffled(self, rng: np.random.Generator) -> list[int]:
        return self.in_runs(super().shuffled(rng), rng)

    def arranged(self, indices: list[int]) -> list[int]:
        return sorted(indices, key=lambda index: len(self.split.samples[index].texts[0]))


class _Recordings(SourceReader):
    most_held_out = 24

    def source(self, index: int) -> np.ndarray:
        return open_recording(self.split.root, self.split.samples[index].name, self.rules)


class _Spectrograms(_Recordings, _LedReader):
    """Some samples are led along a text with timestamps, and a few are silenced, so that a student keeps both."""

    scored_together = 2

    @cached_property
    def _plain_rules(self) -> dict[str, Any]:
        return self.rules.model_dump(exclude={"files"})

    def _encoder_input(self, index: int) -> torch.Tensor:
        samples = np.zeros(1, np.float32) if index % _SILENCE_EVERY == 1 else self.source(index)
        first_window = samples[: self.rules.window_frames * self.rules.hop_length]
        return torch.from_numpy(audio.log_mel(first_window, self._plain_rules))

    def _constraints(self, index: int, first_logits: np.ndarray) -> Constraints:
        prompt = self._plain_rules["prompt"]
        language = prompt["language"]
        if not language and prompt["languages"]:
            language = whisper.likeliest_language(prompt, first_logits)
        return whisper.constraints_for(self._plain_rules, language, timestamps=index % _TIMESTAMPS_EVERY == 2)

    def mean_length(self) -> float:
        return self.rules.shape[0]


class _Pieces(_Recordings):
    """A piece of each recording, from its middle or, for training, from anywhere."""

    scored_together = 4

    def check(self) -> None:
        root, most = self.split.root, self.rules.most_seconds
        if long := [sample.name for sample in self.split.samples if recording_seconds(root, sample.name) > most]:
            raise InputError(
                f"This model takes at most {most:g} s, and {len(long)} of the recordings of {root} last longer, "
                f"such as {long[0]}. Cut them into shorter ones."
            )

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        length, pieces = _CTC_SECONDS * self.rules.sampling_rate, []
        for row, index in enumerate(indices):
            samples = self.source(index)
            samples = audio.standardised(samples) if self.rules.standardises else samples
            spare = max(0, len(samples) - length)
            start = int(draws[row].integers(spare + 1)) if draws else spare // 2
            pieces.append(np.resize(samples[start : start + length], length))  # A short one is repeated.
        return Batch(Waveforms({"input_values": torch.from_numpy(np.stack(pieces))}).to(self.device), None)

    def mean_length(self) -> float:
        return _CTC_SECONDS * self.rules.sampling_rate / self.rules.hop_length


def open_source_reader(
    split: Split, rules: SequenceRules, device: torch.device, teacher: Bundle | None
) -> SourceReader:
    kinds: dict[str, Callable[..., SourceReader]] = {"text": _Texts, "whisper": _Spectrograms, "ctc": _Pieces}
    return kinds[rules.kind](split, rules, device, teacher)
