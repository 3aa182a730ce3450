"""The choice among resolution, tokens, ranks and widths, against a deterministic runtime."""

import numpy as np
import pytest
import torch

from slimgate.core import InputError, compress
from slimgate.core.config.loops import FinetuneConfig, RefitConfig, SearchConfig
from slimgate.core.config.recipe import FormConfig, ImportanceConfig, ProbeConfig, PruningConfig, Target, Workload
from slimgate.core.config.settings import make_recipe
from slimgate.core.feeding.effort import count_work
from slimgate.core.measure.timer import Comparison
from slimgate.core.pruning import planner
from slimgate.core.pruning.importance import measure_importance
from slimgate.core.pruning.trades import NOTHING, Offer, cheapest_mix
from slimgate.core.reports.report_page import render_report
from slimgate.core.run import cut_stages
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.form import Form, rank_site
from slimgate.core.training.distill import finetune
from tests.simulated import simulate_timer
from tests.support import ARCHITECTURES, BRIEF, make_data, make_feed, make_teacher, profile_by_macs

UNTIMED = ProbeConfig(enabled=False)


def cut(teacher, images, speedup, kinds):
    data, target = make_data(images), Target(speedup=speedup)
    profile = profile_by_macs(teacher, Workload(), PrecisionPlan(name="fp32"), None, PruningConfig(multiple=4))
    aimed = (data, profile, target)
    gated = cut_stages.build_gated_student(
        teacher, *aimed, ImportanceConfig(samples=16), FormConfig(kinds=kinds), UNTIMED, RefitConfig()
    )
    gated, _ = cut_stages.lagrangian_train(gated, *aimed, SearchConfig(steps=4), UNTIMED, teacher)
    student, journal = cut_stages.export_pruned(teacher, gated, *aimed, UNTIMED, RefitConfig(rounds=1, samples=32))
    cost = profile.cost.of(count_work(teacher.formed(student.spec.form)))
    return student, 1 / cost(student.structure.fractions(student.spec.plan)), journal.summary["holdout_kl"]


def test_the_cheapest_mix_multiplies_shares_and_adds_damages():
    first, second = [NOTHING, Offer(0.7, 1), Offer(0.5, 5)], [NOTHING, Offer(0.7, 2), Offer(0.4, 9)]
    assert cheapest_mix([first, second], 0.7) == [first[1], NOTHING]
    assert cheapest_mix([first, second], 0.5) == [first[1], second[1]]
    assert cheapest_mix([first, second], 0.1) == []


def test_another_teachers_plan_is_cut_as_the_whole_importance_would_cut_it(images):
    teacher, config = make_teacher(), ImportanceConfig(samples=16)
    feed, layer = make_feed(teacher, images), "layer3.0.conv2"
    site = next(x for x in teacher.structure.sites if x.consumers)
    profile = profile_by_macs(teacher, Workload(), PrecisionPlan(name="fp32"), None, PruningConfig(multiple=4))
    chooser = planner.Planner(teacher, feed, profile, FormConfig(), config, UNTIMED, RefitConfig())
    form = Form(ranks={layer: 8})
    base, cut = chooser.cut_alike(form, {site.name: [0, 1, 2, 3], rank_site(layer): [0, 1, 2, 3]})

    whole = measure_importance(teacher, feed, config, [layer])
    assert cut.spec.plan[site.name] == sorted(whole.units[site.name].topk(4).indices.tolist())
    assert cut.spec.plan[rank_site(layer)] == [0, 1, 2, 3]
    inputs = teacher.example(2)
    torch.testing.assert_close(base.model(*inputs), teacher.formed(form, whole.bases).model(*inputs))


def test_more_things_to_trade_meet_the_target_with_less_damage(images):
    teacher = make_teacher("vit")
    (narrow, _, narrow_kl), (free, speedup, kl) = (cut(teacher, images, 3, kinds) for kinds in ([], "auto"))
    assert free.spec.form and not narrow.spec.form
    assert speedup >= 3
    assert kl < narrow_kl


@pytest.mark.parametrize(("kinds", "field"), [(["resolution"], "image_size"), (["tokens"], "tokens")])
def test_only_the_named_kinds_are_traded(kinds, field, images, monkeypatch):
    monkeypatch.setattr(planner, "NEGLIGIBLE", 0.05)  # Or narrower layers, which are always allowed, would win.
    student, speedup, _ = cut(make_teacher("vit"), images, 1.4, kinds)
    assert student.spec.form.model_dump(exclude_defaults=True, exclude={"crop"}).keys() == {field}
    assert speedup >= 1.4


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        ({}, ["resolution", "tokens", "rank", "window", "shortlist", "decoder"]),
        ({"pruning.kinds": ["mlp"]}, []),
        ({"pruning.kinds": ["mlp"], "form.kinds": ["rank"]}, ["rank"]),
        ({"sparsity.zeros": 0.5}, []),
    ],
)
def test_a_recipe_that_says_what_to_prune_keeps_the_teachers_form(settings, kinds):
    usual = {"model.id": "resnet18", "data.path": "images", "target.speedup": 2}
    assert make_recipe({}, usual | settings).resolved_form.kinds == kinds
    with pytest.raises(InputError, match=r"sparsity\.zeros works on the teacher's own form"):
        make_recipe({}, usual | {"sparsity.zeros": 0.5, "form.kinds": ["rank"]})


@pytest.mark.parametrize(
    ("kind", "form"), [("basic", Form(image_size=16)), ("vit", Form(tokens={"blocks.0": 2, "blocks.1": 0}))]
)
def test_a_student_of_another_form_learns_from_the_teacher(kind, form, images):
    teacher = make_teacher(kind)
    student, config = teacher.formed(form), FinetuneConfig(steps=40, label_loss=0, mixed_precision="off")
    trained, journal = finetune(teacher, student, make_feed(teacher, images), config)
    (_, before), (_, after) = sorted(journal.curves["holdout_kl"])
    assert after < 0.9 * before
    assert trained.spec.form == form
    assert not torch.equal(trained.model(*teacher.example(1)), student.model(*teacher.example(1)))


@pytest.mark.slow
def test_the_report_and_its_page_set_the_student_beside_each_shortcut(images, monkeypatch):
    simulate_timer(monkeypatch.setattr)
    settings = BRIEF | {"model.args": ARCHITECTURES["basic"][1], "form.kinds": ["resolution"]}
    report = compress("resnet18", images, speedup=2, precision="int8", settings=settings).report

    rows = report.beside_shortcuts()
    assert [row[:2] for row in rows[:2]] == [("teacher", "1.00×"), ("int8 alone", "1.50×")]
    # The smaller image is measured in the precision that ships, as a user would try it.
    assert rows[-2][0] == f"int8, {report.form.image_size} px"
    assert report.shortcuts[-1].speedup == pytest.approx(report.speedup)
    assert render_report(report).count("<circle") == len(rows)
    assert rows[-1][:3] == ("student", f"{report.speedup:.2f}×", f"{report.stages['export']['accuracy']:.1%}")
    assert all(f"<th>{row[0]}</th><td>{row[1]}</td>" in render_report(report) for row in rows)


@pytest.mark.slow
def test_a_form_that_measures_too_slow_loses_to_one_that_meets_the_target(images, monkeypatch):
    def merging_gains_nothing(baseline, candidate, *_):
        share = ((candidate.spec.form.image_size or 32) / 32) ** 2
        return Comparison(np.ones((1, 3)), np.full((1, 3), share))

    monkeypatch.setattr("slimgate.core.measure.latency_profile.time_against", merging_gains_nothing)
    teacher, kinds = make_teacher("vit"), FormConfig(kinds=["resolution", "tokens"])
    profile = profile_by_macs(teacher, Workload(), PrecisionPlan(name="fp32"), None, PruningConfig(kinds=["block"]))
    aimed = (make_data(images), profile, Target(speedup=1.1), ImportanceConfig(samples=16))
    assert (
        cut_stages.build_gated_student(teacher, *aimed, kinds, ProbeConfig(), RefitConfig()).bundle.spec.form.image_size
        == 24
    )
