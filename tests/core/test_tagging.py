"""Token classification: its files, its windows and its metric."""

import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from slimgate.core import InputError, compress
from slimgate.core.config.recipe import DataConfig
from slimgate.core.serving.windows import cut_sentence
from slimgate.core.serving.within_texts import find_entities
from tests.support import index_data
from tests.tasks import GATED, PLAIN, open_run, run_whole, score_rows, write_jsonl
from tests.texts import FILLERS, LENGTH, MOODS, save_text_model, write_table

TASK = "token-classification"
TAGS = ["O", "B-bad", "I-bad", "B-good", "I-good"]


def sentences(count, seed=0):
    """Some are longer than a window."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        pairs = []
        for mood in rng.choice(list(MOODS), rng.integers(1, 7)):
            pairs += [(word, "O") for word in rng.choice(FILLERS, 2)] + [(MOODS[mood][0], f"B-{mood}")]
            pairs += [(MOODS[mood][1], f"I-{mood}")] * rng.integers(2)
        yield [[str(x) for x in column] for column in zip(*pairs, strict=True)]


def as_conll(rows, line="{}\t{}\n", gap="\n"):
    return gap.join("".join(map(line.format, words, tags)) for words, tags in rows)


def save_tagger(folder, tags=TAGS, kind="bert"):
    save_text_model(folder, kind, transformers.AutoModelForTokenClassification, id2label=dict(enumerate(tags)))
    return folder


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for seed, (name, count) in enumerate({"train": 200, "test": 40}.items()):
        (folder / f"{name}.conll").write_text(as_conll(sentences(count, seed)))
    return folder


def read(path):
    return [[(x.texts, x.truth) for x in split.samples] for split in index_data(DataConfig(path=str(path)), TASK)]


def test_each_way_to_save_tags_gives_the_same_sentences(tmp_path):
    rows = [*sentences(20), [["#", "#film", '"'], ["O", "B-good", "O"]]]
    texts = {
        "plain.conll": as_conll(rows),
        "tab.conll": as_conll(rows, gap="\t\n"),
        "comments.iob": as_conll(rows, gap="\n# sent_id = 3\n"),
        "conll2003.txt": "-DOCSTART- -X- -X- O\n\n" + as_conll(rows, "{} NN I-NP {}\n"),
        "windows.tsv": "\ufeff" + as_conll(rows).replace("\n", "\r\n"),
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
    write_jsonl(tmp_path / "rows.jsonl", [{"tokens": words, "ner_tags": tags} for words, tags in rows])
    write_table(tmp_path / "pandas.csv", ["tokens", "tags"], rows)
    write_table(tmp_path / "numpy.csv", ["tokens", "tags"], [map(np.array, row) for row in rows])
    (tmp_path / "rows.tsv").write_text("tokens\ttags\n" + "".join("\t".join(map(" ".join, x)) + "\n" for x in rows))
    numbered = {"tokens": [x for x, _ in rows], "ner_tags": [list(map(TAGS.index, x)) for _, x in rows]}
    schema = {"huggingface": json.dumps({"info": {"features": {"ner_tags": {"feature": {"names": TAGS}}}}})}
    pyarrow.parquet.write_table(pyarrow.table(numbered, metadata=schema), tmp_path / "hub.parquet")

    expected = read(tmp_path / "plain.conll")
    assert sorted(x for split in expected for x in split) == sorted((tuple(x), tuple(y)) for x, y in rows)
    assert [path.name for path in tmp_path.iterdir() if read(path) != expected] == []


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conll", "a O\nb O\n\nfilm\n", "line 4 has 1 columns, and most lines have 2"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1 has 2 tokens and 1 tags"),
        ("a.jsonl", '{"tokens": ["a"], "tags": ["O"]}\n{"tokens": ["b"]}', "mixes samples that have tags"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("length", [4, 7, 12, 100])
def test_each_word_is_answered_for_once_by_its_first_token(length):
    pieces = ["[CLS]", "[SEP]", "[UNK]", "a", "b", "##a", "##b"]
    tokenizer = Tokenizer(models.WordPiece({x: n for n, x in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    words = ("abba", "b", "a.b", "", "baa", "a b", "bb", "a") * 2
    windows = list(cut_sentence(tokenizer, words, length))
    assert all(len(x.ids) <= length and (x.ids[0], x.ids[-1]) == (0, 1) for x in windows)
    answered = [
        (word, pieces[token]) for x in windows for token, word in zip(x.ids, x.detail, strict=True) if word >= 0
    ]
    assert answered == [(number, word[0]) for number, word in enumerate(words) if word]


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-PER I-PER O B-LOC", [("PER", 0, 1), ("LOC", 3, 3)]),
        ("I-PER I-PER B-PER", [("PER", 0, 1), ("PER", 2, 2)]),
        ("B-PER I-LOC I-LOC", [("PER", 0, 0), ("LOC", 1, 2)]),
        ("B-PER E-PER I-PER S-PER E-PER", [("PER", 0, 1), ("PER", 2, 2), ("PER", 3, 3), ("PER", 4, 4)]),
        ("U-PER B-creative-work L-creative-work", [("PER", 0, 0), ("creative-work", 1, 2)]),
    ],
)
def test_entities_follow_the_rules_of_the_conll_script(tags, entities):
    assert find_entities(tags.split()) == entities


def f1_score(right, guessed):
    """For BIO tags, an entity is any tag and all that continue it."""

    def entities(sentences):
        for number, tags in enumerate(sentences):
            line = "".join(f"{tag} " for tag in tags)
            for found in re.finditer(r"[BI]-(\w+) (I-\1 )*", line):
                yield number, found[1], line.count(" ", 0, found.start()), found[0].count(" ")

    true, given = set(entities(right)), set(entities(guessed))
    return 2 * len(true & given) / (len(true) + len(given))


def test_entity_f1_counts_whole_entities_across_windows(tmp_path, data):
    teacher, untaught, _, reporting = open_run(save_tagger(tmp_path), data, **{"workload.sequence_length": 8})
    rng, right = np.random.default_rng(0), [list(sample.truth) for sample in reporting.samples]
    guessed = [[rng.choice(TAGS) if rng.random() < 0.2 else tag for tag in tags] for tags in right]

    def tagger(tags):
        return lambda batch: torch.eye(5)[[TAGS.index(tags[x.group - 1][n]) for x in batch.truth for n in x.detail]]

    found = score_rows(teacher.spec, reporting, tagger(guessed), tagger(right))
    assert (untaught, found.student.metric, found.teacher.score, found.samples) == (False, "entity F1", 100, len(right))
    assert found.student.score == pytest.approx(100 * f1_score(right, guessed)) == pytest.approx(100 * found.agreement)
    assert found.drop_interval[0] < found.drop < found.drop_interval[1]


def test_other_tags_get_a_new_head_and_a_teacher_that_does_not_know_its_own_is_refused(tmp_path, data):
    teacher, untaught, *_ = open_run(save_tagger(tmp_path / "other", ["O", "B-PER", "I-PER"]), data)
    assert (untaught, teacher.spec.labels) == (True, sorted(TAGS))
    with pytest.raises(InputError, match="near chance on this data: its entity F1"):
        compress(save_tagger(tmp_path / "same", TAGS[::-1]), data, speedup=2, settings={"data.holdout": 0.3})


def test_the_recipe_names_the_tags_of_a_new_head_where_the_data_has_numbers(tmp_path):
    rows = [{"tokens": words, "ner_tags": list(map(TAGS.index, tags))} for words, tags in sentences(30)]
    model, path = save_tagger(tmp_path / "model", ["O", "B-PER", "I-PER"]), write_jsonl(tmp_path / "rows.jsonl", rows)
    teacher, untaught, _, reporting = open_run(model, path, **{"model.labels": TAGS})
    assert (teacher.spec.labels, untaught) == (TAGS, True)

    def right(batch):
        return torch.eye(5)[[int(row.sample.truth[word]) for row in batch.truth for word in row.detail]]

    assert score_rows(teacher.spec, reporting, right).student.named_scores == {"entity F1": 100}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_the_whole_job_trains_a_head_and_keeps_what_it_learnt(tmp_path, data, kind):
    model = save_tagger(tmp_path / "model", ["O", "B-PER", "I-PER"], kind)
    # A random model knows only the positions that it is trained on here, so it must not read longer windows.
    settings = {"workload.sequence_length": LENGTH, "model.max_length": LENGTH, "train_teacher.steps": 60}
    settings |= GATED | {"target.speedup": 1.1, "probes.enabled": False} if kind == "bert" else PLAIN
    result = run_whole(model, data, tmp_path / "out", "entity F1", settings)
    assert result.report.teacher.score > 95
    assert result.report.student.score > 90


@pytest.mark.slow
def test_plain_text_is_judged_by_the_teacher(tmp_path):
    (path := tmp_path / "lines.txt").write_text("".join(" ".join(words) + "\n" for words, _ in sentences(100)))
    report = compress(save_tagger(tmp_path / "model"), path, precision="fp32", settings=PLAIN).report
    assert (report.metric, report.teacher.score) == ("entity F1 against the teacher", 100)
    assert report.student.score == pytest.approx(100 * report.agreement)
    assert report.stages["fine-tune"]["kl"] < report.stages["cut"]["kl"]
