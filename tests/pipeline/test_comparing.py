"""What a sweep's plot and a run's description show at a glance."""

import pytest

from slimgate.core.base.journal import Shortcut
from slimgate.core.models.bundle import State, Transformation
from slimgate.pipelines.sweep_plot import draw_sweep
from slimgate.steps.tracking.runs import describe_run
from tests.shipped import make_report


@pytest.fixture
def report():
    teacher, student = (State(parameters=1, size_bytes=1, median_ms=1, accuracy=1 - x, kl=x) for x in (0, 0.01))
    return make_report(
        classes={"blue": 0.9999},
        history=[Transformation(name="export", before=teacher, after=student)],
        shortcuts=[Shortcut(name="int8 alone", speedup=2.0, kl=0.02, agreement=0.9, accuracy=0.98)],
    )


def test_targets_that_share_a_file_share_a_label_and_noise_does_not_fill_the_plot(report):
    quality, shortcuts = draw_sweep({"speedup=1.3": report, "speedup=2": report}).axes
    assert [x.get_text() for x in quality.texts] == ["speedup=1.3\nspeedup=2\n2.10×, fp32", "teacher"]
    assert {x.get_text(): x.xy for x in shortcuts.texts} == {
        "teacher": (1, 0),
        "speedup=1.3\nspeedup=2": (2.1, 0.01),
        "int8 alone": (2, 0.02),
    }
    low, high = quality.get_ylim()
    assert high - low > 1


def test_the_description_has_the_metric_and_the_shortcuts(report):
    assert describe_run(report) == (
        "top-1 100.0% at 2.10× in fp32. On held-out data: "
        "teacher, 100.0% at 1.00×; int8 alone, 98.0% at 2.00×; student, 99.0% at 2.10×."
    )


def test_a_metric_of_the_users_stays_text_in_markdown(report, monkeypatch):
    monkeypatch.setattr(type(report), "quality", "![a_b](c) <i> 7.0")
    assert describe_run(report).startswith(r"!\[a\_b\](c) \<i\> 7.0 at")
