"""The tasks whose answers are places in a text: entities, and the span that answers a question."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from slimgate.core.serving.requests import BadRequest, Request, text_of
from slimgate.core.serving.served import Answer, Served, noting_cut
from slimgate.core.serving.windows import (
    LONGEST_SAMPLE,
    NOWHERE,
    Window,
    best_span,
    cut_context,
    cut_sentence,
    longest_question,
)

_LETTER = r"[^\W\u3040-\u30ff\u3400-\u9fff]"  # Each Chinese or Japanese character counts as a word.
_WORD = re.compile(rf"https?://\S+|[@#]?{_LETTER}+(?:[.&-]{_LETTER}+)*|\S")
_ENTITY_TAG = re.compile(r"([BIESLU])-(.+)")


class _Cut(NamedTuple):
    text: str
    windows: list[Window]
    words: Sequence[tuple[int, int]] = ()  # Each has its start and its end.
    has_cut_question: bool = False


def _check_length(characters: int) -> None:
    """Refuses a text that is too long before it is split into words, which is slow.

    Its spaces do not count, so it has room for those.
    """
    if characters > 2 * LONGEST_SAMPLE:
        raise BadRequest(f"it has over {LONGEST_SAMPLE:,} characters")


class _InWindows(Served):
    def cut(self, cutter: Callable[..., Iterator[Window]], texts: Sequence[str]) -> list[Window]:
        if sum(map(len, texts)) > LONGEST_SAMPLE:
            raise BadRequest(f"it has over {LONGEST_SAMPLE:,} characters")
        if not "".join(texts[-1:]).strip():
            raise BadRequest("it has no text")
        return list(cutter(self.encoder.uncut, texts, self.encoder.length))

    def by_sample(self, prepared: list[_Cut]) -> Iterator[tuple[_Cut, list[tuple[Window, Any]]]]:
        outputs = self.run([self.tokens(x.ids, x.types) for sample in prepared for x in sample.windows])
        for sample in prepared:
            yield sample, list(zip(sample.windows, islice(outputs, len(sample.windows)), strict=True))


class Tagger(_InWindows):
    fields = ("text", "words")

    def prepare(self, request: Request) -> _Cut:
        if (words := request.get("words")) is None:
            text = text_of(request, "text")
            _check_length(len(text))
            # Python takes accents and vowel signs for punctuation.
            lettered = "".join("a" if unicodedata.category(x).startswith("M") else x for x in text)
            places = [found.span() for found in _WORD.finditer(lettered)]
        elif isinstance(words, list) and request.get("text") is None:
            _check_length(len(words))
            text = " ".join(text_of({"a word": word}, "a word") for word in words)
            ends = np.cumsum([len(word) + 1 for word in words]).tolist()
            places = [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)]
        else:
            raise BadRequest("give either text, or words as a list")
        return _Cut(text, self.cut(cut_sentence, [text[start:end] for start, end in places]), places)

    def answer(self, prepared: list[_Cut]) -> list[Answer]:
        answers = []
        for sample, results in self.by_sample(prepared):
            text, places = sample.text, sample.words
            tags = ["O"] * len(places)  # A word that has no token keeps this tag.
            for window, (logits,) in results:
                for word, output in zip(window.detail.tolist(), logits.argmax(1).tolist(), strict=False):
                    if word != NOWHERE:
                        tags[word] = self.labels[output]
            spans = [(label, places[first][0], places[last][1]) for label, first, last in find_entities(tags)]
            entities = [{"label": x, "text": text[start:end], "start": start, "end": end} for x, start, end in spans]
            answers.append({"entities": entities, "words": [text[start:end] for start, end in places], "tags": tags})
        return answers


def find_entities(tags: list[str]) -> list[tuple[str, int, int]]:
    """Each with its first and last word, as the CoNLL script finds them."""
    entities: list[tuple[str, int, int]] = []
    unfinished = None
    for place, tag in enumerate(tags):
        position, label = found.groups() if (found := _ENTITY_TAG.fullmatch(tag)) else ("", None)
        if label and label == unfinished and position in "IEL":
            entities[-1] = label, entities[-1][1], place
        elif label:
            entities.append((label, place, place))
        unfinished = label if position in ("B", "I") else None
    return entities


class Answerer(_InWindows):
    fields = ("question", "context")

    def prepare(self, request: Request) -> _Cut:
        texts = [text_of(request, "question").strip(), text_of(request, "context")]
        windows = self.cut(cut_context, texts)
        if (windows[0].detail == NOWHERE).all():
            raise BadRequest("context has no tokens")
        question = self.encoder.uncut.encode(texts[0], add_special_tokens=False)
        return _Cut(texts[1], windows, has_cut_question=len(question) > longest_question(self.encoder.length))

    def answer(self, prepared: list[_Cut]) -> list[Answer]:
        may_abstain, answers = self.manifest["architecture"]["args"].get("abstains", False), []
        for sample, results in self.by_sample(prepared):
            spans = [best_span(starts, ends, window.detail) for window, (starts, ends) in results]
            score, start, end, _ = max(spans, key=lambda span: span.score)
            no_answer_score = min(span.abstaining for span in spans)
            if may_abstain and no_answer_score > score:
                start = end = 0
            found = {"answer": sample.text[start:end], "start": start, "end": end, "score": score}
            answers.append(noting_cut(found | {"no_answer_score": no_answer_score}, sample.has_cut_question))
        return answers
