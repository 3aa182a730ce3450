"""A language model in w8, in w4, and in int8 with a scale for each token."""

import copy
import math
import shutil

import numpy as np
import pytest
import torch

from slimgate.core import InputError
from slimgate.core.config.recipe import QuantizeConfig, Target, Workload
from slimgate.core.measure.evaluation import Judge, depends_on_batch
from slimgate.core.measure.timer import Comparison
from slimgate.core.precision import survey
from slimgate.core.precision.blockwise import round_blockwise
from slimgate.core.precision.formats import choose_formats
from slimgate.core.precision.rounding import round_by_token
from slimgate.core.precision.sensitivity import measure_sensitivity
from slimgate.core.precision.shipping import ship
from slimgate.core.run import stages
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.onnx_runtime import open_session, run_session
from slimgate.core.runtimes.quantize import PrecisionPlan, convert, formats_of, nearest_grids, packed
from slimgate.core.runtimes.tuning import Tuning
from slimgate.core.structure.form import Form
from slimgate.pipelines import load_recipe
from tests import hollow_cuda
from tests.core.test_gpu_files import error_of
from tests.core.test_text_models import uneven
from tests.support import make_feed, survey_and_choose
from tests.texts import DECODERS, text_teacher, write_prose

CACHED, SAMPLES = Tuning(operators="cached"), QuantizeConfig(samples=48)
HEAD = "model.lm_head"
PLANS = {
    "w8": PrecisionPlan(name="w8"),
    "w4": PrecisionPlan(name="w4"),
    "mixed": PrecisionPlan(name="w4", wide_layers=[HEAD]),
    "blocks of 64": PrecisionPlan(name="w4", formats={HEAD: "4 bits in blocks of 64"}),
    "int8": PrecisionPlan(name="int8", by_token=True),
    "standard int8": PrecisionPlan(name="int8", by_token=True, tuning=Tuning(operators="standard")),
}


def subject(folder, kind="llama", **args):
    teacher = text_teacher(folder / "model", kind, **args)
    return teacher, make_feed(teacher, write_prose(folder / "a.txt"))


def logits_of(exported, inputs):
    return torch.from_numpy(run_session(open_session(exported.onnx, "cpu", 1), inputs.arrays())["logits"])


@pytest.mark.parametrize("precision", PLANS)
@pytest.mark.parametrize(("kind", "args"), [("llama", {}), ("mistral", DECODERS["mistral"]), ("gpt2", {})])
def test_the_file_computes_what_its_grids_stand_for(kind, args, precision, tmp_path):
    (teacher, feed), plan = subject(tmp_path, kind, **args), PLANS[precision]
    student, inputs = teacher.pruned(uneven(teacher)), feed.batch("test", 0, 4).inputs
    grids, model = round_blockwise(student, plan, feed.batch("calibration", 0, 16).inputs), copy.deepcopy(student.model)
    for name, grid in grids.items():
        (layer := model.get_submodule(name)).weight = torch.nn.Parameter(grid.weight())
        if plan.by_token and isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, x, s=grid.smoothing: round_by_token(x[0] / s) * s)
    exported = export_onnx(student, plan.tuning)
    file = packed(exported, plan, grids)
    actual, expected = logits_of(file, inputs), model(*inputs).detach()
    # The runtime rounds the activations too, and a tie among those may fall either way.
    assert (actual - expected).norm() < 0.025 * expected.norm()
    graph = file.onnx.graph().graph
    assert not [
        x.name for x in graph.initializer if x.data_type == 1 and math.prod(x.dims) > 800 and "wpe" not in x.name
    ]
    assert ("com.microsoft" in {node.domain for node in graph.node}) == (precision != "standard int8")


def test_tied_weights_are_packed_once(tmp_path):
    tied, untied = (
        convert(export_onnx(subject(tmp_path / str(x), vocab_size=4000, tie_word_embeddings=x)[0]), PLANS["w8"], [])
        for x in (True, False)
    )
    assert untied.onnx.size - tied.onnx.size == pytest.approx(4000 * (64 + 2 * 4), rel=0.02)


@pytest.mark.parametrize(("kind", "share"), [("llama", 0.5), ("gemma3_text", 0.8), ("phi3", 0.5)])
def test_gptq_keeps_more_than_the_nearest_values(kind, share, tmp_path):
    teacher, feed = subject(tmp_path, kind, **DECODERS[kind])
    plan, judge = PrecisionPlan(name="w4", tuning=CACHED), Judge(teacher, feed)
    files = ship(teacher, plan, feed, SAMPLES), convert(export_onnx(teacher, CACHED), plan, [])
    ours, nearest = (judge.score_file(file, "onnxruntime", "cpu").kl for file in files)
    assert 0 < ours < share * nearest


def test_int8_by_token_survives_a_huge_channel_and_ignores_its_batch(tmp_path):
    teacher, feed = subject(tmp_path)
    with torch.no_grad():
        for layer in teacher.model.model.model.layers:  # The same function.
            layer.mlp.up_proj.weight[0] *= 300
            layer.mlp.down_proj.weight[:, 0] /= 300
    ours, dynamic = (ship(teacher, PrecisionPlan(name="int8", by_token=x), feed, SAMPLES) for x in (True, False))
    damage = [Judge(teacher, feed).score_file(file, "onnxruntime", "cpu").kl for file in (ours, dynamic)]
    assert damage[0] < min(0.01, 0.1 * damage[1])
    inputs = feed.batch("test", 0, 4).inputs
    torch.testing.assert_close(logits_of(ours, inputs)[:1], logits_of(ours, inputs[:1]), atol=1e-4, rtol=1e-4)
    assert not depends_on_batch(ours)


def test_the_estimated_damage_is_that_of_the_nearest_values(tmp_path):
    teacher, feed = subject(tmp_path, tie_word_embeddings=False)
    model = copy.deepcopy(teacher.model)
    for name, grid in nearest_grids(teacher, PLANS["w4"]).items():
        model.get_submodule(name).weight.data = grid.weight()
    estimate = sum(measure_sensitivity(teacher, "w4", feed).values())
    assert estimate == pytest.approx(Judge(teacher, feed)(model).kl, rel=0.35)


@pytest.mark.parametrize(
    ("needed", "price", "wide"),
    [
        (1.9, 1, "abcd"),
        (2.2, 1, "bcd"),
        (2.6, 1, "cd"),
        (math.inf, 1, "d"),
        (math.inf, 100, ""),
        (math.inf, 0.05, "bcd"),
    ],
)
def test_layers_get_4_bits_until_the_target_is_met_or_pruning_is_cheaper(needed, price, wide):
    damage, sizes = {"c": 0.2, "a": 0.01, "d": 5, "b": 0.1}, dict.fromkeys("abcd", 100)

    def speedup_of(plan):
        return 1 / (0.25 + 0.0625 * len(plan.wide_layers))

    assert choose_formats(PLANS["w4"], lambda _: damage, sizes, speedup_of, needed, price).wide_layers == list(wide)


@pytest.mark.parametrize(
    ("middle", "needed", "chosen"),
    [
        (0.12, 2.6, ["Q5_0", "Q8_0"]),
        (0.12, 3.2, ["IQ4_NL", "Q8_0"]),
        (0.12, 3.7, ["IQ4_NL", "Q5_0"]),
        (0.3, 3.7, ["IQ4_NL"] * 2),
    ],
)
def test_llama_cpp_gets_only_the_formats_that_measure_faster(middle, needed, chosen):
    seconds = {"Q8_0": 0.25, "Q5_0": middle, "IQ4_NL": 0.05, "Q4_0": 0.049}
    damage = {"Q5_0": {"a": 0.001, "b": 0.02}, "IQ4_NL": {"a": 0.004, "b": 0.08}}

    def speedup_of(plan):
        return 1 / sum(seconds[plan.format_of(layer).name] for layer in "ab")

    plan = PrecisionPlan(name="w4", runtime="llama.cpp")
    plan = choose_formats(plan, damage.__getitem__, {"a": 1, "b": 1}, speedup_of, needed, 1)
    assert [plan.format_of(layer).name for layer in "ab"] == chosen


@pytest.mark.parametrize(("needed", "chosen"), [(9, "IQ4_NL"), (11, "Q4_0")])
def test_a_less_exact_format_of_as_many_bits_is_only_for_a_target_that_needs_it(needed, chosen):
    seconds = {"Q8_0": 0.5, "Q5_0": 0.5, "IQ4_NL": 0.1, "Q4_0": 0.08}
    damage = {"IQ4_NL": {"a": 0.010}, "Q4_0": {"a": 0.0101}}
    plan = PrecisionPlan(name="w4", runtime="llama.cpp")
    plan = choose_formats(plan, damage.__getitem__, {"a": 1}, lambda x: 1 / seconds[x.format_of("a").name], needed, 1)
    assert plan.format_of("a").name == chosen


@pytest.mark.parametrize(
    ("target", "chosen"),
    [({"speedup": 2}, "w8"), ({"speedup": 3.4}, "w4"), ({"speedup": 3.4, "max_perplexity_rise": 0}, "w8")],
)
def test_auto_takes_the_fewest_bits_that_the_target_needs(target, chosen, tmp_path, monkeypatch):
    def timed(_, candidate, *__):
        nodes = [x for x in candidate.onnx.graph().graph.node if x.op_type == "MatMulNBits"]
        bits = np.mean([x.i for node in nodes for x in node.attribute if x.name == "bits"] or [0])
        return Comparison(np.ones((1, 4)), np.full((1, 4), 0.15 + 0.03 * bits if bits else 1))

    monkeypatch.setattr(survey, "time_against", timed)
    monkeypatch.setattr("slimgate.core.models.scores.Evaluation.perplexity_rise", property(lambda x: x.kl - 0.002))
    teacher, feed = subject(tmp_path)
    plan = survey_and_choose(teacher, feed.data, "auto", Target(**target), Workload(phase="decode"), SAMPLES)
    assert (plan.name, plan.tuning, plan.baseline) == (chosen, CACHED, CACHED)
    assert plan.alone.name == f"{chosen} alone"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["w8", "w4"])
def test_on_cuda_the_rest_is_in_fp16_and_nothing_falls_to_the_cpu(name, libraries, tmp_path):
    teacher, fused = subject(tmp_path)[0], Tuning(operators="fused")
    file = convert(export_onnx(teacher, fused), PrecisionPlan(name=name, half=True, tuning=fused), [])
    assert error_of(file, open_session(file.onnx, "cpu", 1), teacher.example(2)) < (0.05 if name == "w8" else 0.5)
    steps = [x for x in file.onnx.graph().graph.initializer if ".steps" in x.name]
    assert (file.precision, {x.data_type for x in steps}) == (name, {10})
    (placed,) = hollow_cuda.place(libraries, [(str(shutil.copy(file.onnx.path, tmp_path)), {"enable_cuda_graph": "1"})])
    assert not [name for name in placed["operators"] if "Memcpy" in name]


def test_other_models_are_refused_these_precisions():
    settings = {"model.id": "resnet18", "model.pretrained": False, "data.path": ".", "target.speedup": 2}
    with pytest.raises(InputError, match="w4 is for language models"):
        stages.fingerprint(load_recipe(None, settings | {"precision": "w4"}))


@pytest.mark.parametrize("precision", ["w4", "int8"])
def test_zeros_stay_and_a_wide_layers_halves_stay_wide(precision, tmp_path):
    (teacher, feed), name = subject(tmp_path), "model.model.layers.1.mlp.down_proj"
    teacher.model.get_parameter(f"{name}.weight").data[:, ::2] = 0
    weight = round_blockwise(teacher, PLANS[precision], feed.batch("calibration", 0, 16).inputs)[name].weight()
    assert not weight[:, ::2].any() and weight[:, 1::2].any()
    formats = formats_of(teacher.formed(Form(ranks={name: 8})), PrecisionPlan(name="w4", wide_layers=[name]))
    assert [x for x in formats if formats[x].bits == 8] == [f"{name}.0", f"{name}.1"]
