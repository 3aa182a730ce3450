"""From raw inputs to answers, with no server."""

import json

import numpy as np
import pandas as pd
import pytest
import transformers

from slimgate.core.run.prediction import open_for_requests
from slimgate.core.serving.chat import ChatTemplate
from slimgate.core.serving.opening import open_served
from slimgate.core.serving.requests import BadRequest, as_requests
from slimgate.core.serving.whole_samples import one_class
from slimgate.core.serving.within_texts import find_entities
from tests.raw import TASKS, case_for, shipped_for
from tests.texts import text_teacher


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    made = {}

    def bundle(task):
        if task not in made:
            folder = tmp_path_factory.mktemp(task)
            made[task] = shipped_for(task, folder / "model"), folder / "out"
            made[task][0].save(folder / "out")
        return made[task]

    return bundle


@pytest.mark.parametrize("task", TASKS)
def test_the_answers_are_those_that_are_scored_alone_and_in_a_batch(task, bundles, tmp_path):
    shipped, folder = bundles(task)
    (requests, check), served = case_for(shipped, tmp_path), open_for_requests(folder)
    check(json.loads(json.dumps(served.predict(requests))))
    check(open_served(folder, served.graphs, 4).predict(requests))


@pytest.mark.parametrize(
    ("task", "data", "cause"),
    [
        ("image-classification", "photos/cat.jpg", "Sample 1: image is a text, but not base64"),
        ("image-classification", [b"GIF89"], "it is no image"),
        ("image-classification", {"image": [b""]}, "it is empty"),
        ("image-classification", {"image": None}, "must be the bytes of a file"),
        ("text-classification", {"sentence": "fine"}, "takes text, text_pair, and not sentence"),
        ("text-classification", ["fine", 3], "Sample 2: text must be a text, and is 3"),
        ("text-classification", ["\ud83d"], "half of a Unicode surrogate pair"),
        ("text-classification", {"text": []}, "holds no sample"),
        ("reranking", {"query": ["a", "it"], "passage": ["a"]}, "query has 2, passage has 1"),
        ("reranking", {"query": "a"}, "passage is missing"),
        ("text-embedding", {"text": "a", "role": "title"}, "role must be query or document"),
        ("token-classification", " ", "has no text"),
        ("token-classification", {"words": ["a", 1]}, "a word must be a text"),
        ("question-answering", {"question": "a", "context": "a " * 60_000}, "over 100,000 characters"),
        ("text-generation", {"prompt": "a", "max_new_tokens": "9"}, "must be a whole number"),
        ("text-generation", {"prompt": "a " * 3000}, "has 3001 tokens, and the model takes from 1 to 2047"),
        ("text-generation", {"messages": ["a"]}, "each has a role"),
    ],
)
def test_a_bad_request_is_told_its_cause(task, data, cause, bundles):
    with pytest.raises(BadRequest, match=cause):
        open_for_requests(bundles(task)[1]).predict(data)


def test_every_form_of_a_request_gives_the_same_records():
    records = [{"query": "q", "passage": "a"}, {"query": "q", "passage": "b"}]
    for data in (records, pd.DataFrame(records), {"query": np.array("q"), "passage": np.array(["a", "b"])}):
        assert as_requests(data, "query") == records
    assert as_requests(pd.Series(["a"]), "text") == as_requests("a", "text") == [{"text": "a"}]
    assert (
        as_requests({"words": ["a", "b"]}, "text")
        == as_requests({"words": [["a", "b"]]}, "text")
        == [{"words": ["a", "b"]}]
    )


def test_gaps_in_a_frame_are_missing_fields(bundles):
    served, records = (
        open_for_requests(bundles("text-generation")[1]),
        [{"prompt": "a", "max_new_tokens": 2}, {"prompt": "it"}],
    )
    assert served.predict(pd.DataFrame(records)) == served.predict(records)


def test_words_keep_their_marks(bundles):
    (answer,) = open_for_requests(bundles("token-classification")[1]).predict("हिन्दी cafe\u0301 東京")
    assert answer["words"] == ["हिन्दी", "cafe\u0301", "東", "京"]


def test_entities_point_into_the_text(bundles):
    text = "The  plot, it's dull-witty: fine and great!"
    (answer,) = open_for_requests(bundles("token-classification")[1]).predict(text)
    assert answer["words"] == ["The", "plot", ",", "it", "'", "s", "dull-witty", ":", "fine", "and", "great", "!"]
    assert answer["entities"]
    for entity, (label, first, last) in zip(answer["entities"], find_entities(answer["tags"]), strict=True):
        assert (entity["label"], entity["text"]) == (label, text[entity["start"] : entity["end"]])
        assert entity["text"].replace(" ", "") == "".join(answer["words"][first : last + 1])


def test_a_lone_logit_stands_for_two_classes():
    answer = one_class(np.array([np.log(3)]), ["spam"])
    assert answer == {"label": "spam", "probabilities": pytest.approx({"spam": 0.75, "not spam": 0.25})}


def test_a_template_renders_as_in_transformers(tmp_path):
    text_teacher(tmp_path, "llama")
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}\n  {% for x in messages %}\n{% if x.role == 'tool' %}{% continue %}{% endif %}\n"
        "{%- generation %}{{ x | tojson }}{% endgeneration -%}\n{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
    messages = [{"role": "user", "content": "<é>"}, {"role": "tool"}, {"role": "assistant", "content": "{{ 1 }}"}]
    files = {path.name: path.read_text() for path in tmp_path.glob("*") if path.suffix in (".json", ".jinja")}
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert ChatTemplate(files).render(messages, prompting=True) == expected
