"""The control logic, against a deterministic runtime."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slimgate.core import InputError
from slimgate.core.config.loops import DualConfig, SearchConfig
from slimgate.core.config.recipe import ImportanceConfig, ProbeConfig, PruningConfig, Target, Workload
from slimgate.core.measure.latency_profile import LatencyProfile
from slimgate.core.pruning.gates import project
from slimgate.core.pruning.search import Dual, Search, lagrangian_train
from slimgate.core.pruning.solver import solve, tighten
from slimgate.core.pruning.student import GatedStudent
from slimgate.core.runtimes.quantize import PrecisionPlan
from tests.support import gate_widths, interrupt_at, mac_cost, make_data, make_limits, make_teacher, same_weights

TEACHER = make_teacher()
COST = mac_cost(TEACHER)
LIMITS = make_limits(TEACHER)


def random_logits(limits, seed=0, mean=2.0):
    generator = torch.Generator().manual_seed(seed)
    return {site.name: mean + torch.randn(site.size, generator=generator) for site in limits.sites}


def latency(plan):
    return COST(TEACHER.structure.fractions(plan))


def runtime(factor=1.0):
    return lambda plan, pairs: factor * latency(plan)


def search(feed, probe=None, checkpoint=None, cost=COST, budget=0.5, **settings):
    config = SearchConfig(**{"steps": 10, "batch_size": 4, "mixed_precision": "off"} | settings)
    student = GatedStudent(TEACHER, project(random_logits(LIMITS), LIMITS), cost)
    return lagrangian_train(student, feed, budget, LIMITS, config, probe, 5, checkpoint)


def test_a_lasting_violation_keeps_raising_lambda_and_slack_lowers_it():
    dual, values = Dual(DualConfig(smoothing=0, clip=30)), []
    for measured in [1.1] * 20 + [0.98] * 20:
        dual.update(measured, 1)
        values.append(dual.value)
    assert values[:20] == sorted(set(values[:20]))
    assert values[19:] == sorted(set(values[19:]), reverse=True)
    for measured, bound in ((100, 30), (0.01, 0)):
        for _ in range(50):
            dual.update(measured, 1)
        assert dual.value == bound


def test_gates_and_lambda_rest_during_warm_up_and_then_take_turns(feed):
    _, history = search(feed, steps=12, gate_warmup=0.5, accumulation=2)
    assert [step for step, _ in history.curves["lambda"]] == [7, 9, 11]
    warmed, _ = search(feed, steps=1, gate_warmup=0)
    assert same_weights(warmed.bundle.model, TEACHER.model)


def test_every_parameter_is_in_exactly_one_group(feed):
    objective = Search(GatedStudent(TEACHER, random_logits(LIMITS), COST), feed, 0.5, LIMITS, SearchConfig(), None, 5)
    grouped = [id(parameter) for group in objective.parameter_groups() for parameter in group["params"]]
    assert sorted(grouped) == sorted(id(parameter) for parameter in objective.module.parameters())
    assert len(grouped) == len(list(TEACHER.model.parameters())) + 3
    assert len(objective.gates.shift) == len(LIMITS.sites)


@pytest.mark.slow
def test_probes_correct_a_cost_model_that_is_30_percent_off_and_the_target_is_reached(feed):
    trained, history = search(feed, runtime(1.3), steps=160, patience=None)
    assert trained.cost(TEACHER.structure.fractions({})) == pytest.approx(1.3, rel=0.01)
    assert history.curves["measured_latency"][0][1] > 0.8
    latency, multiplier = (history.curves[name][-1][1] for name in ("predicted_latency", "lambda"))
    # The constraint is an inequality: under the budget λ must let go, and the export hands the slack back.
    assert latency == pytest.approx(0.5, rel=0.05) or (0.4 < latency < 0.5 and multiplier == 0)


@pytest.mark.slow
def test_the_search_stops_early_once_it_has_settled(feed):
    _, history = search(feed, budget=0.75, steps=300, patience=3, ramp=0)
    assert history.summary["steps"] < 300
    assert history.curves["predicted_latency"][-1][1] <= 0.75 * 1.04


def test_multiplying_all_latencies_changes_nothing(feed):
    plain, _ = search(feed, runtime(1.3))
    scaled, _ = search(feed, runtime(1300), cost=COST.scaled(1000), budget=500)
    torch.testing.assert_close(scaled.logits, plain.logits, atol=1e-2, rtol=0)


def test_a_failing_probe_is_an_error(feed):
    def broken(plan, pairs):
        raise OSError("no runtime")

    with pytest.raises(OSError, match="no runtime"):
        search(feed, broken)


def test_a_resumed_search_equals_an_uninterrupted_one(feed, tmp_path, monkeypatch):
    settings = {"steps": 14, "checkpoint_every": 6}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, Search, 9)
        search(feed, runtime(1.3), tmp_path / "state", **settings)
    (resumed, history), (straight, straight_history) = (
        search(feed, runtime(1.3), path, **settings) for path in (tmp_path / "state", None)
    )
    torch.testing.assert_close(resumed.logits, straight.logits, atol=0, rtol=0)
    assert same_weights(resumed.bundle.model, straight.bundle.model)
    assert history == straight_history


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 5},
        {"logit_mse": 1},
        {"gate_learning_rate": 0.05},
        {"gate_decay": 0.1},
        {"ramp": 0.9},
        {"sparsity": 5},
        {"binarisation": 5},
        *(
            {"dual": {key: value}}
            for key, value in {"initial": 9, "step": 9, "proportional": 1, "smoothing": 0}.items()
        ),
        {"dual": {"clip": 0.1}},
    ],
    ids=str,
)
def test_every_search_setting_has_an_effect(feed, setting):
    changed, plain = search(feed, **setting)[0].logits, search(feed)[0].logits
    assert any(not torch.equal(changed[name], plain[name]) for name in plain)


@given(
    seed=st.integers(0, 1000),
    budget=st.floats(0.05, 1.1),
    multiple=st.sampled_from([1, 4, 5, 16]),
    min_keep=st.floats(0, 1),
    cap=st.floats(0, 1),
)
def test_plans_keep_multiples_floors_caps_and_the_budget(seed, budget, multiple, min_keep, cap):
    limits = make_limits(TEACHER, multiple=multiple, min_keep=min_keep, max_dropped_blocks=cap)
    plan = solve(random_logits(limits, seed), COST, budget, limits)
    blocks = [site.name for site in TEACHER.structure.sites if site.kind == "block"]
    dropped = sum(not plan[block] for block in blocks)
    assert dropped <= cap * len(blocks)
    at_floor = dropped == limits.most_dropped
    for site in TEACHER.structure.sites:
        if site.kind != "block":
            count = len(plan[site.name])
            assert count >= max(1, min_keep * site.size)
            assert count % multiple == 0 or count == site.size
            at_floor &= count == limits.sizes[site.name][0]
    assert latency(plan) <= budget or at_floor


def test_a_cap_never_forces_a_drop():
    assert solve(random_logits(LIMITS, mean=-9), COST, 1.01, LIMITS) == TEACHER.structure.keep_all()


def test_only_the_named_kinds_are_pruned():
    limits = make_limits(TEACHER, kinds=["channels"])
    fractions = TEACHER.structure.fractions(solve(random_logits(limits), COST, 0, limits))
    assert all((fraction < 1) == (TEACHER.structure[name].kind == "channels") for name, fraction in fractions.items())


def test_projection_holds_floors_and_the_cap():
    projected = project(random_logits(LIMITS, mean=-9), LIMITS)
    assert sum(projected[block].item() < 0 for block in LIMITS.blocks) == LIMITS.most_dropped
    assert all((projected[name] > 0).sum() == sizes[0] for name, sizes in LIMITS.sizes.items() if sizes[0])


@pytest.mark.parametrize("error", [0.7, 1.0, 1.3])
def test_the_export_tightens_or_loosens_until_the_target_just_holds(error):
    plan, _ = tighten(random_logits(LIMITS), COST, 0.5, LIMITS, runtime(error), ProbeConfig())
    assert 2.01 <= 1 / (error * latency(plan)) <= 2.06


def test_a_target_that_never_holds_gives_the_fastest_plan():
    plan, history = tighten(random_logits(LIMITS), COST, 0.5, LIMITS, lambda p, _: 0.6 + latency(p), ProbeConfig())
    assert latency(plan) < 0.25
    assert history.summary["speedup"] < 2


@pytest.mark.parametrize("target", [Target(speedup=5), Target(latency_ms=2)])
def test_a_target_under_the_floor_is_refused_with_the_best_figure(images, target):
    profile = LatencyProfile(
        workload=Workload(),
        precision=PrecisionPlan(name="fp32"),
        pruning=PruningConfig(),
        teacher_ms=10,
        cost=COST,
        floor=0.25,
    )
    with pytest.raises(InputError, match=r"4\.00× \(2\.5 ms\)"):
        gate_widths(TEACHER, make_data(images), profile, target, ImportanceConfig())


def test_a_search_that_harms_the_weights_is_undone(feed):
    result, journal = search(feed, steps="auto", learning_rate=0.3, budget=0.99, patience=1)
    assert journal.summary["kl_after"] > journal.summary["kl_before"]
    assert same_weights(result.bundle.model, TEACHER.model)
