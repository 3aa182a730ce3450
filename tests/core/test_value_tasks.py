"""Multi-label and regression, for texts and for images."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy.stats import pearsonr
from sklearn.metrics import average_precision_score

from slimgate.core import InputError
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.models.bundle import ModelSpec
from tests.support import ARCHITECTURES, index_data
from tests.tasks import PLAIN, covariance_of_direction, hessian_of, open_run, run_whole, score_rows, write_jsonl
from tests.texts import FILLERS, LENGTH, save_text_model, write_table

NAMES = ["dull", "fine", "witty"]
MULTI, REGRESSION = "multi_label_classification", "regression"


def texts(count, seed=0):
    """Each with the flags of the words that it holds."""
    rng = np.random.default_rng(seed)
    for flags in rng.integers(2, size=(count, 3)).tolist():
        yield " ".join(rng.permutation([*rng.choice(FILLERS, 5), *named(flags)])), flags


def named(flags):
    return [name for name, flag in zip(NAMES, flags, strict=True) if flag]


def save_model(folder, problem, labels):
    save_text_model(folder, "bert", problem_type=problem, id2label=dict(enumerate(labels)))
    return folder


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    path = write_table(folder / "flags.csv", ["text", *NAMES], [[text, *flags] for text, flags in texts(40)])
    return {problem: open_run(save_model(folder / problem, problem, NAMES), path) for problem in (MULTI, REGRESSION)}


def test_the_task_follows_from_the_problem_type(teachers):
    found = [(teacher.spec.architecture.task, teacher.spec.labels, new) for teacher, new, *_ in teachers.values()]
    assert found == [("text-multi-label", NAMES, False), ("text-regression", NAMES, False)]


def test_a_lone_logit_with_classes_stays_a_classifier_beside_a_column_of_scores(tmp_path):
    rows = [[text, flags[0], 0.5] for text, flags in texts(30)]
    path = write_table(tmp_path / "data.csv", ["text", "label", "score"], rows)
    assert open_run(save_model(tmp_path, None, ["LABEL_0"]), path)[0].spec.architecture.task == "text-classification"


def test_each_way_to_save_several_labels_gives_the_same_flags(teachers, tmp_path):
    rows, spec = list(texts(30)), teachers[MULTI][0].spec
    for name, spell in {
        "semicolons": lambda x: "; ".join(named(x)),
        "spaces": lambda x: " ".join(named(x)),
        "pandas": named,
        "numpy": lambda x: np.array(named(x)),
        "numpy-flags": np.array,
        "bare-flags": lambda x: ",".join(map(str, x)),
        "numbers": lambda x: ",".join(map(str, np.flatnonzero(x))),
    }.items():
        write_table(tmp_path / f"{name}.csv", ["text", "labels"], [[text, spell(flags)] for text, flags in rows])
    write_table(tmp_path / "columns.csv", ["id", *NAMES[::-1], "text"], [[7, *x[::-1], text] for text, x in rows])
    write_jsonl(tmp_path / "names.jsonl", [{"text": text, "tags": named(flags)} for text, flags in rows])
    write_jsonl(tmp_path / "hot.jsonl", [{"text": text, "labels": list(map(float, x))} for text, x in rows])

    def right(batch):
        return torch.tensor([dict(rows)[row.sample.texts[0]] for row in batch.truth]) - 0.5

    for path in tmp_path.iterdir():
        split = index_data(DataConfig(path=str(path)), "text-multi-label", NAMES)[0]
        assert score_rows(spec, split, right).student.named_scores == {"mAP": 100, "F1": 100}, path.name


def test_the_metrics_are_the_libraries(teachers):
    rng = np.random.default_rng(0)
    flags = rng.integers(2, size=(50, 3)) * [1, 1, 0]  # No sample has the last label.
    values = flags + rng.normal(size=(50, 3))
    outputs = torch.tensor(values + rng.normal(size=(50, 3)), dtype=torch.float32)
    samples = [Sample("", None, ("a " * n,), tuple(values[n]), truth=("", *named(flags[n]))) for n in range(50)]
    split = Split(root="", samples=samples, digest="")
    multi, regression = (
        score_rows(teacher.spec, split, lambda batch: outputs[[row.number for row in batch.truth]]).student
        for teacher, *_ in teachers.values()
    )
    assert multi.score == pytest.approx(100 * average_precision_score(flags[:, :2], outputs[:, :2]))
    assert regression.score == pytest.approx(100 * pearsonr(values, outputs.numpy()).statistic.mean(), abs=1e-3)
    assert regression.other_scores == {"RMSE": pytest.approx(np.sqrt(((values - outputs.numpy()) ** 2).mean(0)).mean())}


@pytest.mark.parametrize("problem", [MULTI, REGRESSION])
def test_the_direction_has_the_covariance_of_the_divergences_hessian(teachers, problem):
    task, rows = teachers[problem][0].spec.task, torch.tensor([[-2.0, 0.3, 1.0]])
    torch.testing.assert_close(covariance_of_direction(task, rows), hessian_of(task, rows), atol=0.04, rtol=0.02)


@pytest.mark.parametrize(
    ("task", "header", "rows", "message"),
    [
        ("text-regression", "text,score", ["a,1", "b,high"], "line 3: the column score must hold a number, not 'high'"),
        ("text-regression", "text,score", ["a,1", "b,"], "line 3: the column score must hold a number"),
        ("text-multi-label", "text,dull,fine", ["a,1,0", "b,2,1"], "line 3: the column dull must hold 0 or 1"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, task, header, rows, message):
    path = write_table(tmp_path / "data.csv", header.split(","), [row.split(",") for row in rows])
    with pytest.raises(InputError, match=message):
        index_data(DataConfig(path=str(path)), task, NAMES)


def test_a_spec_with_no_spread_is_stored_as_the_release_did(teachers):
    multi, regression = (teacher.spec.model_dump() for teacher, *_ in teachers.values())
    assert "spread" not in multi
    assert ModelSpec.model_validate(regression).spread == pytest.approx([0.5] * 3, abs=0.05)


def write_texts(folder, header, values):
    folder.mkdir()
    for seed, (name, count) in enumerate({"train": 300, "test": 60}.items()):
        write_table(folder / f"{name}.csv", ["text", *header], [[text, *values(x)] for text, x in texts(count, seed)])
    return folder


def write_pictures(folder, header, values):
    """Each flag lights up one colour."""
    (folder / "images").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name, count in {"train": 150, "test": 40}.items():
        rows = [[f"images/{name}{n}.png", flags] for n, flags in enumerate(rng.integers(2, size=(count, 3)))]
        for path, flags in rows:
            Image.fromarray(rng.normal(70 + 100 * flags, 20, (32, 32, 3)).clip(0, 255).astype("B")).save(folder / path)
        write_table(folder / f"{name}.csv", ["path", *header], [[path, *values(flags)] for path, flags in rows])
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "image"])
@pytest.mark.parametrize(
    ("task", "header", "values", "metric"),
    [
        ("multi-label", NAMES, list, "mAP"),
        ("regression", ["target"], lambda flags: [2e5 + 1e4 * np.dot(flags, [1, 2, 4])], "Pearson"),
    ],
)
def test_the_whole_job_trains_a_head_and_keeps_what_it_learnt(tmp_path, kind, task, header, values, metric):
    settings = PLAIN | {"model.task": f"{kind}-{task}", "train_teacher.steps": 200}
    if kind == "text":
        save_text_model(model := tmp_path / "model", "bert", transformers.AutoModel)
        settings["workload.sequence_length"] = LENGTH
    else:
        model, args = ARCHITECTURES["basic"]
        settings |= {"model.args": args, "model.pretrained": False, "workload.image_size": 32}
    data = (write_texts if kind == "text" else write_pictures)(tmp_path / "data", header, values)
    report = run_whole(model, data, tmp_path / "out", metric, settings).report
    assert min(report.teacher.score, report.student.score) > 90
    assert report.student.other_scores.get("RMSE", 0) < 1e4
