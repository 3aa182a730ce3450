"""A stored model on data that it has not seen."""

from dataclasses import replace

import pytest
import torch

from slimgate.core.config.recipe import DataConfig
from slimgate.core.config.settings import make_recipe
from slimgate.core.data.copies import seen_in, unseen_part
from slimgate.core.data.dataset import TrainingData
from slimgate.core.reports.start import Score
from slimgate.core.run.drift import rescore
from slimgate.core.runtimes.export import export_onnx
from tests.shipped import colour_reader, make_report
from tests.support import COLOURS, index_data, write_images

RECIPE = make_recipe({"model": {"id": "colours"}, "data": {"path": "data"}, "target": {"speedup": 2}}, {})
AT_FIRST = Score(
    when="", teacher_sha256="", data_sha256="", samples=30, metric="top-1", teacher=100, student=100, drop=0, kl=0.001
)


def read(folder):
    train, holdout, reporting = index_data(DataConfig(path=str(folder)))
    return TrainingData(train=train, holdout=holdout, augment=RECIPE.augment, seed=0, device="cpu"), reporting


def blind_to_faint_colours():
    """On strong colours it gives the teacher's logits."""
    teacher = colour_reader(3, variant=3)
    pool, flatten, linear = teacher.model
    return export_onnx(replace(teacher, model=torch.nn.Sequential(pool, flatten, torch.nn.Hardshrink(0.9), linear)))


@pytest.mark.parametrize(("strength", "has_drifted"), [(1.0, False), (0.4, True)])
def test_drift_shows_in_new_training_samples_while_the_test_split_stays(tmp_path, strength, has_drifted):
    write_images(tmp_path / "train")
    write_images(tmp_path / "test", seed=1)
    old, _ = read(tmp_path)
    champion = replace(blind_to_faint_colours(), seen=seen_in([old.train, old.holdout]))
    faint = {name: tuple(128 + strength * (value - 128) for value in colour) for name, colour in COLOURS.items()}
    for path in write_images(tmp_path.parent / f"{tmp_path.name}-new", faint, count=6, seed=2).glob("*/*.png"):
        path.rename(tmp_path / "train" / path.parent.name / f"new-{path.name}")
    data, reporting = read(tmp_path)

    teacher = replace(colour_reader(3, variant=3), onnx=None)
    report, drift = rescore(champion, make_report(), AT_FIRST, teacher, data, reporting, RECIPE, None, False)
    assert (report.drop, report.samples, report.speedup) == (0, 60, make_report().speedup)
    new = len(unseen_part(data.train, champion.seen).samples)
    assert str(drift).startswith(f"on the {new} new training samples") == has_drifted
    # Beside a teacher that was trained anew, a greater divergence says nothing of the data.
    assert rescore(champion, make_report(), AT_FIRST, teacher, data, reporting, RECIPE, None, False, True).drift is None


def test_a_fall_of_student_and_teacher_alike_is_drift_and_a_miss_of_speed_stays(images):
    data, reporting = read(images)
    teacher, slow = replace(colour_reader(2), onnx=None), make_report(missed=["the speed-up is 1.9×"])
    report, drift = rescore(colour_reader(2), slow, AT_FIRST, teacher, data, reporting, RECIPE, None, False)
    assert (report.drop, drift) == (0, "its top-1 has fallen from 100.0 to 66.7")
    assert report.missed == slow.missed
