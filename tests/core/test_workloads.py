"""OpenVINO, standard operators, the data's own lengths, and a p95."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from slimgate.core import InputError, compress
from slimgate.core.config.recipe import QuantizeConfig, Target, Workload
from slimgate.core.measure.evaluation import Judge, open_predictor
from slimgate.core.measure.timer import compare, timed_requests
from slimgate.core.models.bundle import Stored
from slimgate.core.precision.shipping import ship
from slimgate.core.precision.survey import draft_plans
from slimgate.core.reports.contest import why_incomparable
from slimgate.core.run.inspection import inspect_model
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.open_vino import OpenVino
from slimgate.core.runtimes.quantize import PrecisionPlan, convert
from tests.core.test_text_models import TEXT_BRIEF
from tests.families import make_model
from tests.machine import Machine
from tests.support import VIT, make_feed, profile_by_macs, replace_stage, survey_and_choose
from tests.texts import LENGTH, save_text_model, text_teacher, write_reviews


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["basic", "vit", "bert", "llama"])
@pytest.mark.parametrize("workload", [{"runtime": "openvino"}, {"operators": "standard"}])
def test_standard_files_give_the_teachers_answers_in_each_precision(kind, workload, images, tmp_path):
    teacher, workload = make_model(kind, tmp_path), Workload(**workload)
    feed = make_feed(teacher, write_reviews(tmp_path / "a.csv") if kind in ("bert", "llama") else images)
    plans = draft_plans(teacher, workload)
    assert {plan.name for plan in plans} - {"bf16"} == {"fp32", "int8"}
    for plan in plans:
        shipped = ship(teacher, plan, feed, QuantizeConfig(samples=32))
        assert {node.domain for node in shipped.onnx.graph().graph.node} == {""}
        damage = Judge(teacher, feed).score_file(shipped, workload.runtime, "cpu").kl
        assert abs(damage) < 1e-3 if plan.name == "fp32" else 0 < damage < 0.02


def test_openvino_computes_in_fp32_unless_told_and_refuses_what_the_cpu_lacks(teacher, feed, monkeypatch):
    inputs = teacher.example(3)
    actual = open_predictor(export_onnx(teacher), "openvino", "cpu")(inputs)
    torch.testing.assert_close(actual, teacher.model(*inputs), atol=1e-4, rtol=1e-4)
    monkeypatch.setattr(OpenVino, "has_hardware_for", lambda _, precision: precision != "bf16")
    with pytest.raises(InputError, match="no instructions for bf16"):
        survey_and_choose(teacher, feed.data, "bf16", Target(speedup=2), Workload(runtime="openvino"), QuantizeConfig())
    with pytest.raises(ValueError, match="does not run on cuda"):
        Workload(runtime="openvino", device="cuda")


def test_bf16_is_another_model_than_fp32_to_the_cache_and_the_registry(teacher):
    full = export_onnx(teacher)
    assert convert(full, PrecisionPlan(name="bf16"), []).digest != full.digest


def test_openvino_never_loads_its_telemetry():
    script = (
        "import sys\nfrom slimgate.core.serving.open_vino import has_bf16\nhas_bf16()\n"
        "print([name for name, module in sys.modules.items() if module and name.startswith('openvino_telemetry')])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_an_inspection_times_every_other_runtime_and_precision():
    settings = {"model.pretrained": False, "model.args": VIT, "workload.image_size": 32, "profile.plans": 4}
    found = {(x.runtime, x.precision) for x in inspect_model("vit_tiny_patch16_224", settings).alternatives}
    expected = {("onnxruntime", "int8"), ("openvino", "fp32"), ("openvino", "int8"), ("pytorch", "fp32")}
    assert found - {("openvino", "bf16")} == expected


def test_a_p95_sees_the_slow_calls_that_a_median_passes_over():
    def speedup(percentile):
        return Machine(lambda call: 4 if call % 20 == 11 else 1).compare(120, percentile=percentile)

    assert (speedup(50).speedup, speedup(95).speedup) == pytest.approx((2, 0.5))
    assert speedup(95).speedup_interval()[0] == pytest.approx(0.5)


def test_both_models_get_every_shape_equally_often():
    machine, shapes = Machine(), [(0.01, 0.008), (0.02, 0.01), (0.06, 0.02)]

    def open_pair():
        return [
            machine.runner(name, x) for pair in shapes for name, x in zip(("teacher", "student"), pair, strict=True)
        ]

    middle, tail = (compare(open_pair, Workload(percentile=x), 20, machine) for x in (50, 95))
    assert sorted(middle.baseline.round().ravel()) == [10] * 7 + [20] * 7 + [60] * 7
    assert (middle.speedup, middle.baseline_ms, tail.speedup, tail.baseline_ms) == pytest.approx((2, 20, 3, 60))


def test_timed_texts_are_as_long_as_the_datas_and_a_batch_as_its_longest(tmp_path):
    spec = text_teacher(tmp_path, "bert").spec
    with pytest.raises(InputError, match="only a run with that setting"):
        timed_requests(spec, Workload(lengths="data"))
    short, other = (
        spec.model_copy(update={"preprocessing": spec.preprocessing.model_copy(update={"lengths": lengths})})
        for lengths in ([4] * 80 + [12] * 20, [5])
    )

    def shapes(batch_size):
        requests = timed_requests(short, Workload(lengths="data", batch_size=batch_size))
        return sorted(x["attention_mask"].shape for x in requests)

    assert shapes(1) == [(1, 4)] * 16 + [(1, 12)] * 4
    assert shapes(4) == [(4, 4)] * 8 + [(4, 12)] * 12
    assert why_incomparable(short, Workload(), other, Workload()) is None
    assert "another workload" in why_incomparable(short, Workload(), short, Workload(percentile=95))


SIGNAL_AFTER_SESSIONS = """
import signal, sys
from slimgate.core.serving.open_vino import Session
first, second = (Session(sys.argv[1], "fp32", 1) for _ in range(2))
del first, second
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
signal.raise_signal(signal.SIGUSR1)
"""


def test_a_process_survives_a_signal_after_its_openvino_sessions_have_closed(tmp_path):
    graph = '<ir_version: 8, opset_import: ["": 17]> relu (float[2] x) => (float[2] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "model.onnx")
    command = [sys.executable, "-c", SIGNAL_AFTER_SESSIONS, tmp_path / "model.onnx"]
    assert subprocess.check_output(command, text=True) == "handled\n"


@pytest.mark.slow
def test_a_run_on_openvino_judges_the_p95_at_the_datas_lengths(tmp_path, monkeypatch):
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    save_text_model(tmp_path / "model", "bert", initializer_range=0.02)
    settings = TEXT_BRIEF | {"workload.runtime": "openvino", "workload.lengths": "data", "workload.percentile": 95}
    settings |= {"workload.batch_size": 64}
    data, out = write_reviews(tmp_path / "a.csv"), tmp_path / "out"
    report = compress(tmp_path / "model", data, latency_ms=0.6, precision="fp32", out=out, settings=settings).report
    lengths = Stored.open(out).spec.preprocessing.lengths
    assert (min(lengths), np.median(lengths), max(lengths) < LENGTH) == (4, 8, True)
    assert report.student.accuracy > 0.9
    expected = f"the p95 latency is {report.student.p95_ms:.5g} ms, and the target was 0.6"
    assert [x[: len(expected)] for x in report.missed] == [expected] * (report.student.p95_ms > 0.6)
