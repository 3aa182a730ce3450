"""A precision that `auto` has turned down still ships if pruning costs more."""

from types import SimpleNamespace

import onnxruntime
import pytest
import torch

from slimgate.core import compress
from slimgate.core.config.recipe import QuantizeConfig, Target, Workload
from slimgate.core.precision.selection import choose_precision
from slimgate.core.run.stages import kd_finetune
from tests.own_modules import fit, rows, table
from tests.support import profile_by_macs, replace_stage, same_weights
from tests.tasks import GATED

NO_DAMAGE_PAYS = {"quantize.kl_per_doubling": 1e-12}


@pytest.fixture(autouse=True)
def int8_is_five_times_as_fast(monkeypatch):
    monkeypatch.setattr("slimgate.core.precision.selection.time_against", lambda *_: SimpleNamespace(speedup=5.0))
    monkeypatch.setattr("slimgate.core.precision.selection.rank_sensitivity", lambda *_: [])


@pytest.mark.parametrize(
    ("target", "kept"), [({"speedup": 2}, True), ({"speedup": 4.9}, False), ({"speedup": 2, "max_drop": 1}, False)]
)
def test_only_one_that_meets_the_whole_target_alone_is_kept(teacher, feed, monkeypatch, target, kept):
    monkeypatch.setattr("slimgate.core.models.scores.Evaluation.drop", 2.0)
    config = QuantizeConfig(samples=16, kl_per_doubling=1e-12)
    plan = choose_precision(teacher, feed.data, "auto", Target(**target), Workload(), config, False)
    assert (plan.name, plan.reserve and plan.reserve.name) == ("fp32", "int8" if kept else None)


def run(monkeypatch, harm, settings=None):
    def finetune(teacher, pruned, *rest):
        student, journal = kd_finetune(teacher, pruned, *rest)
        with torch.no_grad():
            for parameter in student.model.parameters():
                parameter.mul_(1 - harm)
        return student, journal

    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    replace_stage(monkeypatch, "kd_finetune", finetune)
    settings = GATED | NO_DAMAGE_PAYS | {"probes.enabled": False} | (settings or {})
    return compress(table(), rows(1000), speedup=1.1, metric=fit, settings=settings)


def test_it_replaces_a_worse_student_and_the_report_describes_what_shipped(monkeypatch):
    result, (numbers, kind, prices) = run(monkeypatch, harm=0.5), rows()
    report = result.report
    assert (report.precision, report.student.parameters) == ("int8", report.teacher.parameters)
    assert same_weights(result.model, table())
    assert report.precision_speedup is not None
    assert "the unpruned model ships in int8" in report.shortcut_warning
    assert [step.name for step in report.history] == ["export"]
    assert report.history[0].after.score == pytest.approx(report.shortcuts[0].score)

    session = onnxruntime.InferenceSession(result.onnx, providers=["CPUExecutionProvider"])
    (served,) = session.run(["price"], {"numbers": numbers.numpy(), "kind": kind.numpy()})
    assert fit({"price": torch.from_numpy(served)}, prices) > report.teacher.score - 5


def test_a_student_that_is_as_good_ships(monkeypatch):
    report = run(monkeypatch, harm=0).report
    assert (report.precision, report.shortcut_warning) == ("fp32", None)
    assert report.student.parameters < report.teacher.parameters


def test_a_model_with_zeros_is_never_replaced(monkeypatch):
    report = run(monkeypatch, 0.5, {"sparsity.zeros": 0.5}).report
    assert report.precision == "fp32"
    assert report.student.zeros > 0.3
