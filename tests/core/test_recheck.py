import shutil

import numpy as np
import pytest

from slimgate.core import InputError
from slimgate.core.measure.timer import Comparison
from slimgate.core.reports.output import write_output
from slimgate.core.run.recheck import benchmark_stored, evaluate_stored
from slimgate.core.runtimes.export import export_onnx
from tests.shipped import colour_reader, make_report
from tests.support import COLOURS, write_images


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / "out"
    write_output(folder, colour_reader(2), make_report())
    return folder


def test_all_of_the_data_is_scored_and_classes_match_by_name(bundle, tmp_path):
    write_images(tmp_path, {"GREEN": COLOURS["green"], "Red": COLOURS["red"]}, count=5)
    scores = evaluate_stored(bundle, {"data.path": str(tmp_path)})
    assert (scores.samples, scores.accuracy, scores.per_class) == (10, 0.5, {"green": 1, "red": 0})


def test_a_report_that_cannot_be_read_does_not_stop_the_scoring(bundle, images, tmp_path, messages):
    (shutil.copytree(bundle, tmp_path / "out") / "report.json").write_text("{")
    assert evaluate_stored(tmp_path / "out", {"data.path": str(images)}).accuracy == pytest.approx(2 / 3)
    assert "is not a report of slimgate" in messages.text


def test_data_with_splits_is_scored_on_its_reporting_split(bundle, tmp_path):
    write_images(tmp_path / "train", count=5)
    write_images(tmp_path / "test", count=2, seed=1)
    assert evaluate_stored(bundle, {"data.path": str(tmp_path)}).samples == 6


@pytest.mark.parametrize(
    ("folder", "settings", "message"),
    [("", {}, "no output for pink"), ("pink", {}, "has no labels"), ("", {"seed": 1}, "seed has no effect")],
)
def test_what_cannot_be_scored_is_refused(bundle, tmp_path, folder, settings, message):
    write_images(tmp_path, {"pink": (250, 200, 200)}, count=2)
    with pytest.raises(InputError, match=message):
        evaluate_stored(bundle, {"data.path": str(tmp_path / folder)} | settings)


def test_a_stored_model_is_timed_against_its_unpruned_self_and_its_target(teacher, tmp_path, monkeypatch):
    plan = teacher.structure.keep_all()
    site = next(site for site in teacher.structure.sites if site.kind == "channels")
    write_output(tmp_path / "out", export_onnx(teacher.pruned(plan | {site.name: [0, 1]})), make_report())
    timed = Comparison(np.full((1, 3), 3.0), np.full((1, 3), 2.0))
    monkeypatch.setattr("slimgate.core.measure.benchmark.time_against", lambda *_, **__: timed)

    timing = benchmark_stored(tmp_path / "out", {"workload.batch_size": 4})
    assert (timing.speedup, timing.target_met, timing.student.samples_per_second) == (1.5, False, 2000)
    assert timing.student.parameters < timing.teacher.parameters
    assert timing.teacher.size_bytes == pytest.approx(export_onnx(teacher).onnx.size, rel=0.02)
    assert benchmark_stored(tmp_path / "out", {"target.latency_ms": 2.5}).target_met
    (tmp_path / "out" / "report.json").unlink()
    assert benchmark_stored(tmp_path / "out", {}).target is None
