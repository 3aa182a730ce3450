"""Taggers and answerers. The library cuts a long text, so what it reads is compared with slimgate's first window."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from slimgate.core.data.dataset import Split
from slimgate.core.models.libraries import hugging_face
from slimgate.core.reference import heads
from slimgate.core.reference.comparison import LibraryCheck, Subject, by_size
from slimgate.core.reference.differences import compare_answers, compare_outputs, compare_values
from slimgate.core.reference.served_path import Trace
from slimgate.core.reference.texts import characters
from slimgate.core.reference.transformers_models import (
    compare_encodings,
    load_model,
    longest_input,
    reference_tokenizer,
    watching,
)
from slimgate.core.serving.requests import Request
from slimgate.core.tasks.text import MOST_TOKENS_UNASKED

# Both count tokens, and are those of transformers' examples. slimgate also leaves a question at most a third of a
# window.
_LONGEST_QUESTION, _LONGEST_ANSWER = 64, 30
# So much of a text fills several windows. More would only take time.
_MOST_WORDS, _MOST_CHARACTERS = 2000, 10_000


def _window_length(subject: Subject, tokenizer: Any, model: Any) -> int:
    """The library's limit, unless that is so high that slimgate keeps its windows shorter."""
    timed = subject.teacher.spec.preprocessing.shape[-1]
    most = subject.source.origin.max_length or max(MOST_TOKENS_UNASKED, timed)
    return min(longest_input(subject.source, tokenizer, model), most)


class TaggingCheck(LibraryCheck):
    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        for sample in by_size(split.samples, characters):
            yield sample.name, {"words": list(sample.texts[:_MOST_WORDS])}

    def load_library(self) -> str:
        self._model, tokenizer = load_model(self.subject), reference_tokenizer(self.source)
        heads.fit_transformers_heads(self.subject, self._model)
        tokenizer.model_max_length = _window_length(self.subject, tokenizer, self._model)
        tokenizer.truncation_side = "right"
        self._pipeline = hugging_face.library().pipeline(
            "token-classification", self._model, tokenizer=tokenizer, device="cpu"
        )
        return "transformers' pipeline"

    def compare(self, trace: Trace) -> None:
        first_window, words = trace.calls[0], trace.request["words"]
        with watching(self._model) as calls:
            tokens = self._pipeline(" ".join(words), ignore_labels=[])
        compare_encodings(first_window.inputs, calls[0].inputs)
        logits = calls[0].output.logits[0].numpy()
        allowed = compare_outputs(first_window.outputs[0], logits, self.subject.tolerance)
        if len(trace.calls) > 1:
            return

        # A word has the tag of its first token. A token may begin with the space before its word.
        word_starts = np.cumsum([0, *(len(word) + 1 for word in words[:-1])])
        first_tokens: dict[int, int] = {}
        for token in tokens:
            word = int(np.searchsorted(word_starts, max(token["start"], token["end"] - 1), "right")) - 1
            first_tokens.setdefault(word, token["index"])
        labels = self.teacher.spec.labels
        for word, token in first_tokens.items():
            tag, row = trace.answer["tags"][word], logits[token]
            if row[labels.index(tag)] < row.max() - 2 * allowed:
                compare_answers(tag, labels[row.argmax()], f"the tag of word {word + 1}")


class AnsweringCheck(LibraryCheck):
    """transformers has no pipeline for this task, so its tokenizer and its model are called as its manual shows."""

    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        for sample in by_size(split.samples, characters):
            question, context = sample.texts
            yield sample.name, {"question": question.strip(), "context": context[:_MOST_CHARACTERS]}

    def load_library(self) -> str:
        self._model, self._tokenizer = load_model(self.subject), reference_tokenizer(self.source)
        self._tokenizer.truncation_side = "right"
        return "transformers' tokenizer and model"

    def compare(self, trace: Trace) -> None:
        first_window, context = trace.calls[0], trace.request["context"]
        inputs, offsets = self._encode(trace.request["question"], context)
        compare_encodings(first_window.inputs, inputs)
        output = self._model(**inputs)
        starts, ends = output.start_logits[0].numpy(), output.end_logits[0].numpy()
        allowed = 2 * compare_outputs(np.stack(first_window.outputs), np.stack([starts, ends]), self.subject.tolerance)
        if len(trace.calls) > 1:
            return

        scores = {
            (first, last): float(starts[first] + ends[last])
            for first in offsets
            for last in range(first, first + _LONGEST_ANSWER)
            if last in offsets
        }
        best, no_answer = max(scores.values()), float(starts[0] + ends[0])
        compare_values(trace.answer["score"], best, allowed, "the best span's score")
        compare_values(trace.answer["no_answer_score"], no_answer, allowed, "the score of no answer")
        # Each answer that ties for the best is right.
        candidates = [(score, context[offsets[first][0] : offsets[last][1]]) for (first, last), score in scores.items()]
        if self.teacher.spec.architecture.args.get("abstains"):
            candidates.append((no_answer, ""))
        top_score, top_text = max(candidates)
        if trace.answer["answer"] not in {text for score, text in candidates if score >= top_score - 2 * allowed}:
            compare_answers(trace.answer["answer"], top_text, "the answer")

    def _encode(self, question: str, context: str) -> tuple[dict[str, Any], dict[int, list[int]]]:
        """The model's inputs, and where each token of the context starts and ends in it."""
        longest = _window_length(self.subject, self._tokenizer, self._model)
        encoded = self._tokenizer(question, context, return_offsets_mapping=True, return_tensors="pt", verbose=False)
        parts = encoded.sequence_ids()
        in_question = [place for place, part in enumerate(parts) if part == 0]
        in_context = [place for place, part in enumerate(parts) if part == 1]
        dropped = set(in_question[min(_LONGEST_QUESTION, longest // 3) :])
        room = longest - (len(parts) - len(in_context) - len(dropped))
        dropped |= set(in_context[room:])
        kept = [place for place in range(len(parts)) if place not in dropped]

        offsets = encoded.pop("offset_mapping")[0].tolist()
        inputs = {name: tensor[:, kept] for name, tensor in encoded.items()}
        return inputs, {position: offsets[place] for position, place in enumerate(kept) if parts[place] == 1}
