"""Text that is unlike the training text: what is trained on, what judges, and the limits beside the main one."""

import numpy as np
import pytest
import torch
import transformers

from slimgate.core import InputError
from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.config.recipe import ImportanceConfig, PromotionConfig, Target
from slimgate.core.config.settings import make_recipe
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import predict
from slimgate.core.feeding.unlike_text import varied_texts
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.measure.reporting_sets import read_reporting_sets
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.scores import FurtherScore
from slimgate.core.pruning.importance import score_units
from slimgate.core.reports.verdict import with_quality_verdict
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.training.distill import finetune
from tests.families import cut
from tests.raw import shipped_for
from tests.shipped import make_report
from tests.support import load_model, make_data
from tests.texts import LENGTH, MOODS, WORDS, save_text_model, text_teacher, write_reviews, write_table

RARE = WORDS.index("witty")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return text_teacher(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Short texts of a few words, without the rare one."""
    rng = np.random.default_rng(0)
    rows = [(" ".join(rng.choice(WORDS[4:12], 6)), mood) for mood in [*MOODS] * 100]
    path = write_table(tmp_path_factory.mktemp("narrow") / "texts.csv", ["text", "label"], rows)
    return make_data(path, task="text-classification").model_copy(update={"unlike_text": True})


def test_some_batches_bring_the_words_and_the_lengths_that_the_data_lacks(teacher, data):
    batches = list(Feed(data, teacher).batches("any", range(160), 16))
    unlike = [batch.inputs.tensors["input_ids"] for batch in batches if batch.targets is None]
    assert len(unlike) == pytest.approx(160 / 8, abs=1)
    assert any((ids == RARE).any() for ids in unlike)
    assert max(ids.shape[1] for ids in unlike) > 2 * LENGTH
    assert all((ids[:, 0] == 0).all() and (ids[:, -1] == 2).all() and (ids[:, 1:-1] > 3).all() for ids in unlike)
    # A resumed run gets the same ones.
    again = list(Feed(data, teacher).batches("any", range(100, 160), 16))
    assert all(
        torch.equal(next(iter(x.inputs)), next(iter(y.inputs))) for x, y in zip(batches[100:], again, strict=True)
    )


def test_a_teacher_that_is_trained_and_a_narrow_recipe_get_none(teacher, data):
    narrow = data.model_copy(update={"unlike_text": False})
    for feed in (Feed(data, teacher, labelled_only=True), Feed(narrow, teacher)):
        assert all(batch.targets is not None for batch in feed.batches("any", range(20), 4))


@pytest.mark.parametrize("task", ["text-embedding", "reranking", "token-classification", "question-answering"])
def test_made_up_text_has_the_shape_of_each_tasks_samples(tmp_path, task):
    model = shipped_for(task, tmp_path)
    texts = ("a film", "it was very dull")
    split = Split(root="", samples=[Sample("", None, texts)], digest=task)
    data = make_data(write_reviews(tmp_path / "any.csv"), task="text-classification")
    feed = Feed(data.model_copy(update={"train": split, "unlike_text": True}), model)
    made_up, own = feed.unlike_inputs("any", 0, 8), feed.batch("any", 0, 1).inputs
    assert (type(made_up), list(made_up.tensors)) == (type(own), list(own.tensors))
    assert made_up.tensors["token_type_ids"].max() == own.tensors["token_type_ids"].max()
    assert predict(model.model, made_up).values.isfinite().all()


def test_a_unit_that_only_unlike_text_needs_is_no_longer_taken_for_useless(teacher, data):
    model = teacher.working_copy(torch.device("cpu"))
    bert = model.model.bert
    with torch.no_grad():
        # The first unit of the first MLP now fires for the rare word alone.
        bert.embeddings.word_embeddings.weight[RARE] = 20 * torch.eye(48)[0]
        bert.encoder.layer[0].intermediate.dense.weight[0] = 10 * torch.eye(48)[0]
        bert.encoder.layer[0].intermediate.dense.bias[0] = -40
    changed = Bundle(model, teacher.spec)
    site = next(site.name for site in changed.structure.sites if site.kind == "mlp")

    def rank(unlike_text):
        feed = Feed(data.model_copy(update={"unlike_text": unlike_text}), changed)
        damage = score_units(changed, feed, ImportanceConfig(samples=512))[site]
        return int((damage > damage[0]).sum())

    assert rank(False) == 63
    assert rank(True) < 48


def test_distillation_with_labels_and_accumulation_takes_batches_that_have_none(teacher, data):
    student = cut(teacher, np.random.default_rng(0))
    config = FinetuneConfig(steps=12, batch_size=8, accumulation=8, whiten=False)
    _, journal = finetune(teacher, student, Feed(data, teacher), config)
    assert journal.summary["steps"] == 12
    assert np.isfinite(journal.summary["holdout_loss"])


def test_a_student_that_is_right_only_on_its_own_words_is_found_collapsed(tmp_path, teacher):
    tokenizer = transformers.BertTokenizer().train_new_from_iterator([*varied_texts(), *WORDS], 600)
    save_text_model(tmp_path, "bert", vocab_size=len(tokenizer), initializer_range=0.5)
    tokenizer.model_max_length = 64
    tokenizer.save_pretrained(tmp_path)
    english = export_onnx(load_model(tmp_path, list(MOODS), image_size=LENGTH)[0])
    split = make_data(write_reviews(tmp_path / "reviews.csv"), task="text-classification").holdout
    narrow = english.working_copy(torch.device("cpu"))
    known = [token for sample in split.samples for token in tokenizer.encode(sample.texts[0])]
    table = narrow.model.get_input_embeddings().weight.data
    table[np.setdiff1d(range(len(table)), known)] = 0

    found = evaluate(english, export_onnx(Bundle(narrow, english.spec)), split, "cpu", unlike_text=True)
    assert found.agreement == 1
    report = make_report().model_copy(update={"kept_on_unlike_text": found.kept_on_unlike_text})
    assert "data.only_similar_text" in report.warnings[-1]
    assert evaluate(english, english, split, "cpu", unlike_text=True).kept_on_unlike_text == pytest.approx(1)
    assert evaluate(english, english, split, "cpu", unlike_text=False).kept_on_unlike_text is None
    # A model that knows none of these words cannot be judged on them.
    toy = export_onnx(teacher)
    assert evaluate(toy, toy, split, "cpu", unlike_text=True).kept_on_unlike_text is None


def recipe_with(sets):
    return make_recipe(
        {"model": {"id": "x"}, "data": {"path": "x"}, "target": {"speedup": 1}}, {"reporting_sets": sets}
    )


def test_each_further_set_is_scored_as_a_reporting_split_is(tmp_path, teacher, data):
    labelled = write_reviews(tmp_path / "reviews.csv", 60)
    (plain := tmp_path / "plain.txt").write_text("a witty film\nit was dull\n")
    recipe = recipe_with({"reviews": {"path": str(labelled), "max_drop": 1}, "plain": {"path": str(plain)}})
    sets, student = read_reporting_sets(teacher, data, recipe), export_onnx(cut(teacher, np.random.default_rng(0)))
    reviews, unlabelled = evaluate(teacher, student, data.holdout, "cpu", sets=sets).further
    alone = evaluate(teacher, student, sets.sets[0].split, "cpu")
    assert (reviews.where, reviews.metric, reviews.max_drop) == ("on reviews", "top-1", 1)
    assert (reviews.teacher, reviews.drop) == pytest.approx((alone.teacher.score, alone.drop))
    assert (unlabelled.metric, unlabelled.teacher, unlabelled.max_drop) == ("agreement", 100, None)
    with pytest.raises(InputError, match=r"reporting_sets\.own: This run trains on all"):
        trained = write_table(
            tmp_path / "own.csv", ["text", "label"], [(*x.texts, x.label) for x in data.train.samples]
        )
        read_reporting_sets(teacher, data, recipe_with({"own": {"path": str(trained)}}))
    with pytest.raises(InputError, match=r"reporting_sets\.lost: The data .* does not exist"):
        read_reporting_sets(teacher, data, recipe_with({"lost": {"path": str(tmp_path / "lost.csv")}}))


@pytest.mark.parametrize(
    ("own_limit", "run_limit", "met", "barred"),
    [
        (None, None, True, True),
        (None, 7, True, False),
        (None, 6, False, True),
        (7, 1, True, False),
        (6, 9, False, True),
    ],
)
def test_a_further_score_is_held_to_its_own_limit_or_the_runs(own_limit, run_limit, met, barred):
    score = FurtherScore(where="on the teacher's index", metric="MAP", teacher=80, student=73.7, max_drop=own_limit)
    changes = {"further": [score], "target": Target(speedup=1, max_drop=run_limit)}
    report = with_quality_verdict(make_report().model_copy(update=changes))
    assert report.target_met == met
    assert ["on the teacher's index dropped by 6.30" in x for x in report.broken_limits(PromotionConfig())] == [
        True
    ] * barred
