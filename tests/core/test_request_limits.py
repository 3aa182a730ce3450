"""A request has a limit, and below it the work grows no faster than the request. Work is counted, and never timed."""

import tracemalloc
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from slimgate.core.run.prediction import open_for_requests
from slimgate.core.serving.opening import open_served
from slimgate.core.serving.requests import MOST_SAMPLES, BadRequest, as_requests
from slimgate.core.serving.windows import NOWHERE, cut_context, cut_sentence
from tests.raw import photos, shipped_for


@pytest.mark.parametrize(
    "form",
    [
        lambda texts: texts,
        np.array,
        pd.Series,
        lambda texts: pd.DataFrame({"text": texts}),
        lambda texts: {"query": "one", "passage": texts},
        lambda texts: [{"text": text} for text in texts],
        lambda texts: {"words": [[text] for text in texts]},
    ],
)
def test_a_request_has_a_limit_in_every_form(form):
    assert len(as_requests(form(["a"] * MOST_SAMPLES), "text")) == MOST_SAMPLES
    with pytest.raises(BadRequest, match="has 10,001 samples, and the most is 10,000"):
        as_requests(form(["a"] * (MOST_SAMPLES + 1)), "text")


def test_the_words_of_one_sample_are_not_counted_as_samples():
    assert len(as_requests({"words": ["a"] * (MOST_SAMPLES + 1)}, "text")) == 1


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_long_request_is_prepared_in_parts_that_keep_its_batches_and_its_numbers(tmp_path, monkeypatch):
    shipped_for("image-classification", tmp_path).save(tmp_path)
    session, images = open_for_requests(tmp_path).session, list(photos())[:2]
    served, held, batches = open_served(tmp_path, {"model": session}, 5), [], []
    answer, run = served.answer, session.run
    monkeypatch.setattr(served, "answer", lambda prepared: held.append(len(prepared)) or answer(prepared))
    monkeypatch.setattr(session, "run", lambda names, given: batches.append(len(given["images"])) or run(names, given))

    answers = served.predict(images * 24)
    assert (held, batches) == ([20, 20, 8], [5] * 9 + [3])
    expected = [list(x["probabilities"].values()) for x in served.predict(images)] * 24
    np.testing.assert_allclose([list(x["probabilities"].values()) for x in answers], expected, atol=1e-5)
    with pytest.raises(BadRequest, match="Sample 49: image cannot be read"):
        served.predict([*images * 24, b"no image"])


class Counting:
    """A tokenizer that counts how often each list of its encodings is built."""

    def __init__(self):
        self.tokenizer = Tokenizer(models.WordLevel({"[CLS]": 0, "[SEP]": 1, "a": 2}, "a"))
        self.tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        self.tokenizer.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))

    def encode(self, *texts):
        self.encoding, self.built = self.tokenizer.encode(*texts), Counter()
        return self

    def __len__(self):
        return len(self.encoding)

    def __getattr__(self, name):
        self.built[name] += 1
        return getattr(self.encoding, name)


@pytest.mark.parametrize(
    ("cut", "texts"),
    [(cut_sentence, lambda count: ["a"] * count), (cut_context, lambda count: ["a a", "a " * count])],
    ids=["tagger", "answerer"],
)
def test_windows_cost_no_more_than_their_text_is_long(cut, texts):
    tokenizer, peaks, built = Counting(), [], []
    for count in (400, 4000):
        peaks.append(peak_bytes(lambda count=count: list(cut(tokenizer, texts(count), 32))))
        built.append(tokenizer.built)
    assert built[0] == built[1]
    assert peaks[1] < 15 * peaks[0]


@pytest.mark.parametrize("length", [4, 5, 8, 33, 300])
def test_each_word_is_answered_for_by_the_window_whose_middle_is_nearest(length):
    tokenizer, count = Counting(), 701
    tokenizer.tokenizer.model = models.WordLevel({str(n): n for n in range(count + 2)})
    windows = list(cut_sentence(tokenizer, [str(n + 2) for n in range(count)], length))
    # Each word's id gives its place in the text, and the last token follows them all.
    middles = np.array([np.median([0, *(window.ids[1:-1] - 1), count + 1]) for window in windows])
    owners = {word: n for n, window in enumerate(windows) for word in window.detail.tolist() if word != NOWHERE}
    assert owners == {word: np.abs(word + 1 - middles).argmin() for word in range(count)}
