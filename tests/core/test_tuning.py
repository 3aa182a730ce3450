"""The choices that are made on a GPU. Their files run on the CPU here, and a script gives their speed."""

import numpy as np
import pytest

from slimgate.core import InputError
from slimgate.core.config.recipe import ProfileConfig, PruningConfig, QuantizeConfig, Target, Workload
from slimgate.core.measure import latency_profile
from slimgate.core.measure.timer import Comparison
from slimgate.core.precision import survey, tune
from slimgate.core.runtimes import onnx_runtime
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.tuning import Tuning
from tests.support import make_data, make_teacher, survey_and_choose
from tests.texts import text_teacher

CUDA = Workload(device="cuda")
FUSED, NHWC = Tuning(operators="fused"), Tuning(nhwc=True)


@pytest.fixture
def card(monkeypatch):
    """Takes the milliseconds of each precision and tuning. Gives the pairs that were timed."""
    open_session, timed = onnx_runtime.open_session, []
    monkeypatch.setattr(onnx_runtime, "open_session", lambda file, *_: open_session(file, "cpu", 1))

    def script(milliseconds):
        def time_against(baseline, candidate, workload, pairs):
            timed.append([(x.precision, Tuning.of(x.onnx)) for x in (baseline, candidate)])
            return Comparison(*(np.full((1, pairs), milliseconds(*x)) for x in timed[-1]))

        for module in (survey, tune, latency_profile):
            monkeypatch.setattr(module, "time_against", time_against)
        return timed

    return script


def choose(teacher, images, wanted="auto", workload=CUDA):
    arguments = (wanted, Target(speedup=8), workload, QuantizeConfig(samples=16))
    return survey_and_choose(teacher, make_data(images), *arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tuning"), [("basic", NHWC), ("vit", FUSED)])
@pytest.mark.parametrize("faster_in", [(), ("fp16",), ("fp32", "fp16")])
def test_teacher_and_student_each_get_the_tuning_that_is_faster_for_them(card, images, kind, tuning, faster_in):
    def milliseconds(precision, tuned):
        return {"fp32": 4, "fp16": 2}[precision] * (1 if tuned != tuning else 0.8 if precision in faster_in else 1.1)

    timed = card(milliseconds)
    plan = choose(make_teacher(kind), images)
    assert plan.name == "fp16"
    assert (plan.baseline == tuning, plan.tuning == tuning) == ("fp32" in faster_in, "fp16" in faster_in)
    assert timed[-1] == [("fp32", plan.baseline), ("fp16", plan.tuning)]
    assert plan.alone.speedup == pytest.approx(2.5 if faster_in == ("fp16",) else 2)


@pytest.mark.parametrize(("fault", "message"), [("raises", "does not run fused"), ("errs", "gives other answers")])
def test_a_faster_tuning_whose_kernels_fail_is_left_with_a_warning(card, monkeypatch, messages, fault, message):
    card(lambda _, tuning: 1 if tuning == FUSED else 2)
    open_predictor = tune.open_predictor

    def faulty(file, *arguments):
        predict = open_predictor(file, *arguments)
        if Tuning.of(file.onnx) == FUSED and fault == "raises":
            raise onnx_runtime.state.Fail("no kernel for this head size")
        return (lambda inputs: -predict(inputs)) if Tuning.of(file.onnx) == FUSED else predict

    monkeypatch.setattr(tune, "open_predictor", faulty)
    assert tune.tuned_full(make_teacher("vit"), CUDA) == PrecisionPlan(name="fp32")
    assert message in messages.text


def test_a_faster_tuning_that_fails_only_after_an_odd_cache_is_left_too(card, monkeypatch, messages, tmp_path):
    card(lambda _, tuning: 1 if tuning == FUSED else 2)
    with_blank_cache = onnx_runtime.with_blank_cache

    def choosy(session, arrays):
        new, total = (x.shape[1] for x in arrays.values())
        if total > new and total % 4:
            raise onnx_runtime.state.Fail("attn_bias is not correctly aligned")
        return with_blank_cache(session, arrays)

    monkeypatch.setattr(onnx_runtime, "with_blank_cache", choosy)
    assert tune.tuned_full(text_teacher(tmp_path, "llama"), CUDA).tuning == Tuning()
    assert "not correctly aligned" in messages.text


@pytest.mark.parametrize(("int8_ms", "chosen"), [(1, "int8"), (2.5, "fp16")])
def test_tensorrt_weighs_int8_against_fp16_in_standard_operators(card, images, int8_ms, chosen):
    timed = card(lambda precision, _: {"fp32": 4, "fp16": 2, "int8": int8_ms}[precision])
    plan = choose(make_teacher("vit"), images, workload=Workload(device="cuda", tensorrt=True))
    assert (plan.name, plan.levels) == (chosen, 127)
    assert {tuning.operators for pair in timed for _, tuning in pair} == {"standard"}


@pytest.mark.slow
def test_a_model_that_overflows_in_fp16_stays_in_fp32_or_is_refused(card, teacher, images, monkeypatch):
    def overflow(*_):
        raise FloatingPointError

    card(lambda precision, _: {"fp32": 4, "fp16": 2}[precision])
    monkeypatch.setattr(survey.Judge, "score_file", overflow)
    assert choose(teacher, images).name == "fp32"
    with pytest.raises(InputError, match="fp16 overflows in this model"):
        choose(teacher, images, "fp16")


@pytest.mark.parametrize("smallest_ms", [0.3, 0.9])
def test_a_workload_that_only_waits_for_launches_gets_a_warning(card, teacher, messages, smallest_ms):
    timed = card(lambda _, tuning: smallest_ms if len(timed) == 1 and tuning == NHWC else 1)
    plan = PrecisionPlan(name="fp32", tuning=NHWC)
    latency_profile.profile_latency(teacher, CUDA, plan, ProfileConfig(plans=4), PruningConfig())
    assert ("still takes 90% of the unpruned one's time. Raise workload.batch_size" in messages.text) == (
        smallest_ms == 0.9
    )
