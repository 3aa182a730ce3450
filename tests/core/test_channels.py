"""Each channel of a module's output is judged in its own scale."""

import pytest
import torch

from slimgate.core.data.batch import Entry
from slimgate.core.data.dataset import Sample
from slimgate.core.data.signature import Signature
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.bundle import ModelSpec
from slimgate.core.tasks.channels import measure_scales
from slimgate.core.tasks.measured import measure_spread
from tests.core.test_any_module import opened  # noqa: F401  A fixture.
from tests.core.test_int8_graphs import Detector
from tests.tasks import covariance_of_direction, hessian_of


def detections(classes, cells=30):
    """As (samples, 4 + classes, cells), with boxes in pixels first."""
    logits = torch.randn(64, 4 + classes, cells, generator=torch.Generator().manual_seed(0))
    return torch.cat([640 * logits[:, :4].sigmoid(), (logits[:, 4:] - 2).sigmoid()], 1)


def task_for(outputs, **changes):
    signature = Signature(inputs={}, outputs={"output": tuple(outputs.shape[1:])}, nesting="output")
    scales = {"spread": [measure_spread(outputs)], "channels": [measure_scales(outputs)]} | changes
    architecture = Architecture(library="python", task="module", name="nets:Net")
    return ModelSpec(architecture=architecture, preprocessing=signature, labels=[], **scales).task


def judged(task, student, teacher):
    truth = [Entry(number, number, Sample(str(number), None), None) for number in range(len(teacher))]
    student, teacher = student.flatten(1), teacher.flatten(1)
    return task.score([(student[n : n + 8], teacher[n : n + 8], truth[n : n + 8]) for n in range(0, 64, 8)], [])


LAYOUTS = {
    "channels first": lambda x: x,
    "channels last": lambda x: x.mT,
    "a map": lambda x: x.unflatten(2, (5, 6)),
    "by anchor": lambda x: x.mT.unflatten(1, (3, 2, 5)),
    "flat": lambda x: x.flatten(1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("classes", [3, 200])
def test_one_lost_class_shows_beside_boxes_in_pixels(layout, classes):
    teacher, arrange = detections(classes), LAYOUTS[layout]
    student = teacher.clone()
    student[:, -1] = 0
    evaluation = judged(task_for(arrange(teacher)), arrange(student), arrange(teacher))
    assert evaluation.student.score < 0
    assert evaluation.drop > 100
    assert evaluation.kl > 0.5


@pytest.mark.parametrize("layout", ["channels first", "channels last"])
def test_the_score_is_the_explained_variance_of_the_worst_channel(layout):
    teacher, arrange = detections(3, cells=400), LAYOUTS[layout]
    lost = torch.tensor([0.01, 0.01, 0.01, 0.01, 0.04, 0.09, 0.04])
    student = teacher + (lost * teacher.var((0, 2))).sqrt()[:, None]
    evaluation = judged(task_for(arrange(teacher)), arrange(student), arrange(teacher))
    assert evaluation.student.score == pytest.approx(91, abs=0.2)
    assert evaluation.student.other_scores == {"mean explained variance": pytest.approx(97, abs=0.1)}
    assert evaluation.kl == pytest.approx(0.03 / 2, rel=0.03)


def test_nearly_constant_channels_do_not_drown_the_rest():
    teacher = detections(5)
    teacher[:, 3] = 320 + 1e-7 * teacher[:, 3]
    teacher[:, 4], teacher[:, 5], teacher[:, 6] = 0, 1e-6 * teacher[:, 5], 1 - 1e-6 * teacher[:, 6]
    student = teacher.clone()
    student[:, 3] += 0.01
    student[:, 4:7] += 3e-4
    evaluation = judged(task_for(teacher), student, teacher)
    assert evaluation.student.score > 99
    assert evaluation.kl < 0.005


def test_a_class_that_the_training_samples_lacked_is_measured_against_what_it_does():
    teacher, earlier = detections(3), detections(3)
    earlier[:, -1] = 0
    student = teacher.clone()
    student[:, -1] += 0.1 * teacher[:, -1].std()
    assert judged(task_for(earlier), student, teacher).student.score == pytest.approx(99, abs=0.1)


def test_the_direction_that_ranks_units_weighs_scores_as_it_does_boxes():
    teacher = detections(3, cells=10)
    task, rows = task_for(teacher), teacher.flatten(1)
    stiffness = covariance_of_direction(task, rows).diag()
    torch.testing.assert_close(stiffness, hessian_of(task, rows).diag(), atol=0, rtol=0.01)
    variances = teacher.var(0, correction=0).mean(1, keepdim=True)
    torch.testing.assert_close(stiffness.reshape(7, 10) * variances, torch.full((7, 10), 1 / 70), atol=0, rtol=0.01)


def test_a_bundle_that_stored_no_channels_keeps_one_scale_for_its_output():
    teacher = detections(3)
    task, rows = task_for(teacher, channels=[], spread=[200.0]), teacher.flatten(1)
    assert float(task.divergence(rows + 20, rows, 1.0)) == pytest.approx(0.1**2 / 2)


def test_a_teacher_gets_the_scales_of_its_own_outputs(opened):  # noqa: F811
    model, images = Detector().eval(), torch.randn(80, 3, 6, 6)
    (scales,) = opened(model, images)[0].spec.channels
    assert scales.axis == 0
    assert scales.spreads == pytest.approx(model(images).var(0).mean(1).sqrt().tolist(), rel=0.1)
