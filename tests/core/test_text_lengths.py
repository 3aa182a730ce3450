"""Texts are scored and served as their teacher's own tokenizer cuts them, whatever length is timed."""

import numpy as np
import pytest
import torch
import transformers

from slimgate.core import InputError
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.feeding.feed import open_reader
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.run.prediction import open_for_requests
from slimgate.core.runtimes.export import export_onnx
from tests.support import load_model, make_feed
from tests.texts import LENGTH, MOODS, WORDS, save_text_model, write_table

rng = np.random.default_rng(0)
SHORT, MIDDLE, LONG, ENDLESS = (" ".join(rng.choice(WORDS[4:], count)) for count in (5, 40, 300, 3000))


def retokenized(folder, added=(), **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    tokenizer.add_special_tokens({"extra_special_tokens": list(added)})
    tokenizer.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def teacher_of(folder, **config):
    return load_model(folder, list(MOODS), image_size=LENGTH, **config)[0]


@pytest.mark.parametrize("side", ["right", "left"])
def test_long_texts_and_pairs_are_scored_and_served_as_the_library_cuts_them(tmp_path, side):
    model, tokenizer = save_text_model(tmp_path, "bert"), retokenized(tmp_path, truncation_side=side)
    samples = [(SHORT,), (MIDDLE,), (ENDLESS,), (SHORT, LONG), (LONG, ENDLESS), (ENDLESS, MIDDLE)]
    options = {"truncation": True, "return_token_type_ids": True, "return_tensors": "pt"}
    expected = torch.cat([model(**tokenizer(*texts, **options)).logits for texts in samples]).detach()

    (shipped := export_onnx(teacher_of(tmp_path))).save(tmp_path / "out")
    requests = [dict(zip(("text", "text_pair"), texts, strict=False)) for texts in samples]
    served = [answer["probabilities"]["good"] for answer in open_for_requests(tmp_path / "out").predict(requests)]
    np.testing.assert_allclose(served, expected.softmax(1)[:, 1], atol=1e-4)

    split = Split(root="", samples=[Sample("", "good", texts) for texts in samples], digest="")
    inputs = open_reader(split, shipped.spec, torch.device("cpu")).collate(range(len(samples))).inputs
    np.testing.assert_allclose(open_predictor(shipped, "onnxruntime", "cpu")(inputs), expected, atol=1e-4)


def test_training_reads_the_timed_length_and_scoring_takes_long_texts_in_smaller_batches(tmp_path):
    save_text_model(tmp_path / "model", "bert")
    rows = [(f"{' '.join(rng.choice(WORDS[4:], 70))}", mood) for mood in [*MOODS] * 80]
    feed = make_feed(teacher_of(tmp_path / "model"), write_table(tmp_path / "long.csv", ["text", "label"], rows))
    assert feed.batch("any", 0, 32).inputs.mask.shape == (32, LENGTH)
    assert {batch.inputs.mask.shape for batch in feed.holdout} == {(2, 64)}


def test_a_recipe_may_lower_the_limit_but_not_raise_it(tmp_path):
    save_text_model(tmp_path, "bert")
    assert len(teacher_of(tmp_path, max_length=20).spec.preprocessing.encoder().encode([LONG])) == 20
    with pytest.raises(InputError, match=r"model\.max_length is 65, and the model takes 64"):
        teacher_of(tmp_path, max_length=65)
    with pytest.raises(InputError, match=r"model\.max_length is only 8"):
        teacher_of(tmp_path, max_length=8)


def test_a_text_that_would_take_gigabytes_is_refused_until_the_recipe_says_what_to_do(tmp_path):
    save_text_model(tmp_path, "bert", max_position_embeddings=5000)
    retokenized(tmp_path, model_max_length=5000)
    split = Split(root="", samples=[Sample("line 7", "good", (f"{ENDLESS} {ENDLESS}",))], digest="")
    (shipped := export_onnx(teacher_of(tmp_path))).save(tmp_path / "out")
    with pytest.raises(InputError, match=r"line 7 has over 4,096 tokens.*model\.max_length: 4096 cuts"):
        open_reader(split, shipped.spec, torch.device("cpu")).check()
    with pytest.raises(ValueError, match="Sample 1: it has over 4,096 tokens"):
        open_for_requests(tmp_path / "out").predict([split.samples[0].texts[0]])
    reader = open_reader(split, teacher_of(tmp_path, max_length=5000).spec, torch.device("cpu"))
    reader.check()
    assert reader.count_tokens(0) == 5000


def test_a_roberta_whose_tokenizer_names_no_limit_reads_as_many_tokens_as_it_can(tmp_path):
    model = save_text_model(tmp_path, "roberta", max_position_embeddings=42)
    retokenized(tmp_path, model_max_length=int(1e30))
    limit = teacher_of(tmp_path).spec.preprocessing.limit
    model(torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))


def test_a_special_token_that_the_model_lacks_is_read_as_text(tmp_path):
    """The tokenizer of a published Gemma 3 has one for images."""
    model = save_text_model(tmp_path, "llama")
    assert len(retokenized(tmp_path, ["<image_soft_token>"])) == model.config.vocab_size + 1
    teacher = load_model(tmp_path, [], image_size=LENGTH)[0]
    ids = teacher.spec.preprocessing.encoder().encode(["a film <image_soft_token>"]).ids
    assert ids[:3] == [0, WORDS.index("a"), WORDS.index("film")]
    assert max(*ids, int(teacher.example(64).tensors["input_ids"].max())) < model.config.vocab_size

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["ordinary"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="has 23 tokens, the model 21"):
        load_model(tmp_path, [], image_size=LENGTH)


def test_a_pair_gets_no_token_types_if_its_tokenizer_gives_none(tmp_path):
    model = save_text_model(tmp_path, "bert")
    tokenizer = retokenized(tmp_path, model_input_names=["input_ids", "attention_mask"])
    teacher, encoded = teacher_of(tmp_path), tokenizer(SHORT, SHORT, return_token_type_ids=True)
    inputs = teacher.spec.preprocessing.pad([encoded.input_ids], [encoded.token_type_ids])
    torch.testing.assert_close(teacher.model(*inputs), model(**tokenizer(SHORT, SHORT, return_tensors="pt")).logits)


def test_a_decoder_whose_end_is_its_padding_scores_the_token_before_that(tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    model = save_text_model(tmp_path, "llama", classifier, id2label={0: "BAD", 1: "GOOD"}, pad_token_id=2)
    teacher, ids = teacher_of(tmp_path), [0, 7, 9, 2]
    inputs = teacher.spec.preprocessing.pad([ids, [0, 5, 6, 7, 8, 2]])
    torch.testing.assert_close(teacher.model(*inputs)[:1], model(torch.tensor([ids])).logits)
