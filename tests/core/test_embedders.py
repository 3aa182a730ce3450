"""Embedders, against sentence-transformers itself."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from slimgate.core import InputError, load
from slimgate.core.config.recipe import DataConfig, Workload
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.checks import check_supported
from slimgate.core.reports.contest import why_index_breaks
from slimgate.core.run.prediction import open_for_requests
from slimgate.core.runtimes.export import export_onnx
from tests.support import index_data, load_model
from tests.texts import LENGTH, WORDS, save_text_model

LIMIT = 32
TEXTS = ["a very witty film", "dull", "The Plot", "the plot was very dull and it is weak but fine " * 5]


def save(folder, pooling="mean", after=(), kind="bert", include_prompt=True, lower=False, tokenizer=None, **settings):
    sizes = {"head_dim": 16} if kind == "qwen3" else {}
    save_text_model(
        folder / "base", kind, transformers.AutoModel, **sizes, **({"vocab_size": 300} if tokenizer else {})
    )
    if tokenizer:
        tokenizer.save_pretrained(folder / "base")
    encoder = modules.Transformer(str(folder / "base"), max_seq_length=LIMIT, do_lower_case=lower)
    stack = [encoder, modules.Pooling(48, pooling, include_prompt), *after]
    SentenceTransformer(modules=stack, device="cpu", **settings).save(str(folder / "model"), create_model_card=False)
    return SentenceTransformer(str(folder / "model"), device="cpu")


def teacher_of(folder):
    return check_supported(load_model(folder / "model", [], image_size=LENGTH, task="text-embedding")[0])


def served(folder):
    export_onnx(teacher_of(folder)).save(folder / "out")
    model = open_for_requests(folder / "out")
    model._batch_size = len(TEXTS)  # So that the texts are padded.
    return lambda role="": np.array([x["embedding"] for x in model.predict({"text": TEXTS, "role": role})])


def byte_tokenizer():
    """It has no start token, and a prompt's last colon joins the next word's token, as with Qwen3's embedders."""
    texts = [f"Query:{word} the {word}" for word in WORDS[4:]] * 5
    return transformers.Qwen2Tokenizer().train_new_from_iterator(texts, 300, show_progress=False)


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "cls", "after": [modules.Dense(48, 24), modules.Normalize()]},
        {"pooling": ("max", "weightedmean", "mean_sqrt_len_tokens"), "kind": "distilbert", "lower": True},
        {
            "kind": "xlm-roberta",
            "after": [
                modules.Normalize(),
                modules.Dense(48, 32, bias=False, activation_function=None, use_residual=True),
                modules.Dropout(),
                modules.LayerNorm(32),
            ],
            "truncate_dim": 20,
        },
        {"pooling": "lasttoken", "kind": "qwen3", "after": [modules.Normalize()]},
    ],
    ids=["dense", "poolings", "layers", "decoder"],
)
def test_the_served_vectors_are_the_librarys(tmp_path, options):
    expected = save(tmp_path, **options).encode(TEXTS)
    np.testing.assert_allclose(served(tmp_path)(), expected, atol=1e-4)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXTS[0], return_tensors="pt").input_ids
    np.testing.assert_allclose(load(tmp_path / "out")(ids).detach()[0], expected[0], atol=1e-4)


@pytest.mark.parametrize("case", ["usual", "left out", "bytes"])
def test_each_prompt_gives_the_librarys_vectors_of_long_texts_too(tmp_path, case):
    prompts = {"query": "this is the ", "document": "but ", "topic": "a film ", "usual": "it "}
    options = {"include_prompt": case != "left out", "kind": "distilbert" if case == "left out" else "bert"}
    if case == "left out":
        prompts["passage"] = prompts.pop("document")
    if case == "bytes":
        prompts |= {"query": "the Query:", "document": ""}
        options = {"kind": "qwen3", "pooling": "lasttoken", "tokenizer": byte_tokenizer()}
    model, ours = save(tmp_path, prompts=prompts, default_prompt_name="usual", **options), served(tmp_path)
    np.testing.assert_allclose(ours(), model.encode(TEXTS), atol=1e-4)
    np.testing.assert_allclose(ours("query"), model.encode_query(TEXTS), atol=1e-4)
    np.testing.assert_allclose(ours("document"), model.encode_document(TEXTS), atol=1e-4)
    np.testing.assert_allclose(ours("topic"), model.encode(TEXTS, prompt_name="topic"), atol=1e-4)


def test_the_file_itself_puts_a_prompt_before_a_text(tmp_path):
    model, teacher = save(tmp_path, prompts={"query": "this is the ", "document": "but "}), teacher_of(tmp_path)
    inputs = teacher.spec.preprocessing.pad(model.tokenizer(TEXTS[:3]).input_ids, prompts=[0, 1, 2])
    expected = model.encode([TEXTS[0], f"this is the {TEXTS[1]}", f"but {TEXTS[2]}"])
    np.testing.assert_allclose(teacher.model(*inputs).detach(), expected, atol=1e-4)


def test_a_module_that_cannot_be_followed_is_refused(tmp_path):
    save(tmp_path, after=[modules.Pooling(48, "max")])
    with pytest.raises(InputError, match="has the modules Transformer, Pooling, Pooling"):
        teacher_of(tmp_path)


def scored_pairs(count=60):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS[4:], rng.integers(2, 40))) for _ in range(2 * count)]
    samples = [Sample(str(n), None, (texts[2 * n], texts[2 * n + 1]), (rng.random(),)) for n in range(count)]
    return Split(root="", samples=samples, digest="pairs"), texts


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_pairs_are_scored_whole_by_the_models_own_similarity(tmp_path, similarity):
    model, (split, texts) = save(tmp_path, similarity_fn_name=similarity), scored_pairs()
    found = model.similarity_pairwise(model.encode(texts[::2]), model.encode(texts[1::2]))
    expected = 100 * spearmanr(found, [sample.scores[0] for sample in split.samples]).statistic
    teacher = export_onnx(teacher_of(tmp_path))
    assert evaluate(teacher, teacher, split, "cpu").teacher.score == pytest.approx(expected, abs=0.01)


def test_the_document_with_the_querys_own_id_is_never_found(tmp_path):
    save(tmp_path)
    (tmp_path / "beir/qrels").mkdir(parents=True)
    corpus = {"own": "a witty film", "twin": "a witty film it", "other": "weak weak weak dull poor"}
    lines = (json.dumps({"_id": name, "title": "", "text": text}) for name, text in corpus.items())
    (tmp_path / "beir/corpus.jsonl").write_text("\n".join(lines))
    (tmp_path / "beir/queries.jsonl").write_text(json.dumps({"_id": "own", "text": corpus["own"]}))
    (tmp_path / "beir/qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nown\ttwin\t1\n")
    teacher, split = (
        export_onnx(teacher_of(tmp_path)),
        index_data(DataConfig(path=str(tmp_path / "beir")), "text-embedding")[2],
    )
    # With its own document in the first place, it would get 100 / log2(3).
    assert evaluate(teacher, teacher, split, "cpu").teacher.score == 100


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    save(folder := tmp_path_factory.mktemp("embedder"), after=[modules.Dense(48, 48, activation_function=None)])
    return export_onnx(teacher_of(folder))


def changed(teacher, change):
    model = teacher.working_copy(torch.device("cpu"))
    with torch.no_grad():
        change(model.after_pooling[0].linear)
    return export_onnx(Bundle(model, teacher.spec))


def test_vectors_that_do_not_fit_the_champions_index_are_found_out(embedder):
    def reverse(layer):
        layer.weight.copy_(layer.weight.flip(0)), layer.bias.copy_(layer.bias.flip(0))

    split, _ = scored_pairs()
    near, other = changed(embedder, lambda layer: layer.weight.mul_(1.001)), changed(embedder, reverse)
    assert why_index_breaks(embedder, near, embedder, split, Workload(), 5) is None
    assert "find themselves" in why_index_breaks(embedder, other, embedder, split, Workload(), 5)
    # A champion that reads only the start of each text has filled its index with other vectors.
    cutting = embedder.spec.preprocessing.model_copy(update={"sequence_length": 4, "max_length": None})
    champion = replace(embedder, spec=embedder.spec.model_copy(update={"preprocessing": cutting}))
    assert "find themselves" in why_index_breaks(champion, embedder, embedder, split, Workload(), 5)
