"""No figure rests on a sample that shaped the model, and a run says what it has read."""

import shutil
from dataclasses import replace

import pytest

from slimgate.core import InputError
from slimgate.core.base.plugins import TASKS
from slimgate.core.config.recipe import DataConfig
from slimgate.core.config.settings import make_recipe
from slimgate.core.data.copies import seen_in, without_seen
from slimgate.core.data.sources import index_data, index_for_scoring
from slimgate.core.run import stages
from slimgate.core.run.inspection import _teacher_for_data
from slimgate.core.run.recheck import evaluate_stored
from tests.shipped import colour_reader
from tests.support import write_images
from tests.texts import save_reranker, write_passages


def index(path, task):
    return index_data(DataConfig(path=str(path)), TASKS[task])


def scored_after(path, task, change):
    """The run's splits, and what `evaluate` scores of the changed file."""
    *used, reporting = index(path, task)
    path.write_text(change(path.read_text()))
    return used, reporting, without_seen(index_for_scoring(DataConfig(path=str(path)), TASKS[task]), seen_in(used))


@pytest.mark.parametrize("copy", ["a fine café ", "A  Fine\tcafé", "a fine cafe\u0301", "a\xa0fine café\u200b"])
def test_a_copy_that_differs_by_spaces_or_the_like_is_not_scored(tmp_path, copy):
    (tmp_path / "train.csv").write_text("text\na fine café\n" + "".join(f"text {n}\n" for n in range(9)))
    (tmp_path / "test.csv").write_text(f"text\n{copy}\na fine cafe\n")
    assert [x.texts for x in index(tmp_path, "text-classification")[2].samples] == [("a fine cafe",)]


def test_a_grown_and_reordered_table_is_scored_on_its_reporting_rows_and_its_new_ones(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"text {n},{n % 2}\n" for n in range(50)))

    def change(text):
        return "text,label\nnew,1\n" + "\n".join(text.replace(",", " ,").splitlines()[:0:-1])

    _, reporting, scored = scored_after(tmp_path / "a.csv", "text-classification", change)
    assert {x.texts[0].strip() for x in scored.samples} == {"new", *(x.texts[0] for x in reporting.samples)}


def test_a_query_is_known_again_with_a_further_passage(tmp_path):
    (tmp_path / "a.csv").write_text("query,passage\n" + "".join(f"query {n},old\n" for n in range(20)))
    _, reporting, scored = scored_after(tmp_path / "a.csv", "reranking", lambda x: x + x[14:].replace("old", "new"))
    assert [x.texts for x in scored.samples] == [(*x.texts, "new") for x in reporting.samples]


def test_running_text_is_known_again_when_it_is_cut_elsewhere(tmp_path):
    lines = [f"This is the line with the number {n}, which goes on for a little longer.\n" for n in range(400)]
    (tmp_path / "a.txt").write_text("".join(lines))
    used, _, scored = scored_after(tmp_path / "a.txt", "text-generation", lambda x: "A new start.\n" * 150 + x)
    trained = {line for split in used for x in split.samples for line in x.texts[0].splitlines()}
    assert scored.samples
    assert not trained & {line for x in scored.samples for line in x.texts[0].splitlines()}


def test_a_stored_model_scores_only_the_images_that_it_was_not_made_with(tmp_path):
    train, holdout, reporting = index(write_images(tmp_path / "data", count=10), "image-classification")
    replace(colour_reader(2), seen=seen_in([train, holdout])).save(tmp_path / "out")
    assert evaluate_stored(tmp_path / "out", {"data.path": str(tmp_path / "data")}).samples == len(reporting.samples)
    (tmp_path / "old" / "red").mkdir(parents=True)
    shutil.copy(tmp_path / "data" / train.samples[0].name, tmp_path / "old" / "red" / "renamed.png")
    with pytest.raises(InputError, match="made with every sample"):
        evaluate_stored(tmp_path / "out", {"data.path": str(tmp_path / "old")})


def test_a_run_and_an_inspection_say_what_was_read(tmp_path, messages):
    save_reranker(tmp_path / "model")
    path = write_passages(tmp_path / "passages.csv")
    recipe = make_recipe({}, {"model.id": str(tmp_path / "model"), "data.path": str(path), "target.speedup": 2})
    first = stages.fingerprint(recipe)[1].train.samples[0]
    teacher, lines = _teacher_for_data(recipe)
    assert teacher.spec.architecture.task == "reranking"
    assert lines[:5] == [
        "Task: reranking",
        "Trained on: 29 samples of passages.csv",
        "Held out: 3 samples of passages.csv",
        "Reported on: 8 samples of passages.csv",
        "Columns: query (input); passage (second input); label (truth)",
    ]
    assert lines[5].startswith(f"Sample: {first.name}: {first.texts[0]!r}")
    assert set(lines) <= set(messages.messages)
