"""Tasks with a metric of their own, trained on a card and served there."""

import pytest

from slimgate.core import compress
from slimgate.core.run.recheck import evaluate_stored
from tests.core.test_every_task import KINDS, recover_on, subject, write_subject  # noqa: F401
from tests.gpu import ON_A_CARD, need
from tests.tasks import PLAIN

pytestmark = [*ON_A_CARD, pytest.mark.slow]


def test_a_card_gives_what_the_cpu_does(subject):  # noqa: F811
    sites, kl = recover_on("cpu", subject)
    assert recover_on("cuda", subject) == (sites, pytest.approx(kl, rel=0.05))


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_in_fp16_scores_on_the_card_as_on_the_cpu(kind, tmp_path):
    need("CUDA")
    model, data, settings = write_subject(kind, tmp_path)
    settings |= PLAIN | {"workload.device": "cuda", "effort": 0.05}
    report = compress(model, data, precision="fp16", out=tmp_path / "out", settings=settings).report
    assert (report.precision, report.execution.cpu_nodes) == ("fp16", [])
    assert report.student.macs < report.teacher.macs
    keys = {"data.path": str(data)} | {key: x for key, x in settings.items() if key == "model.task"}
    there, here = (evaluate_stored(tmp_path / "out", keys | {"workload.device": x}).score for x in ("cuda", "cpu"))
    assert there == pytest.approx(here, rel=0.02)
