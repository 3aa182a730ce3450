"""Models as people write them: from a checkpoint, through gates, slices and a refit, to ONNX and back."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from slimgate.core import InputError
from slimgate.core.base.imports import lend
from slimgate.core.config.loops import RefitConfig
from slimgate.core.config.recipe import ImportanceConfig
from slimgate.core.feeding.effort import count_macs, count_work
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.checks import check_supported, surgery_error
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.refit import _Regression, refit_layers
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.training.whitening import whiten
from tests import written
from tests.support import COLOURS, load_model, make_feed, make_limits

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|enable_nested_tensor)")

IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SETTINGS = {"labels": list(COLOURS), "mean": [0.5] * 3, "std": [0.25] * 3, "image_size": 16}
ATTENTIONS = ("products", "einsum", "heads_first", "multihead", "encoder", "tokens_first")


def trained(habit):
    """After a step, as a spectral norm and lazy layers need, and with no scale left at one."""
    torch.manual_seed(0)
    model = written.build(habit)
    (model.eval() if habit == "sync_batch_norm" else model)(IMAGES)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor += 0.2 * torch.rand_like(tensor)
    return model.eval()


def teacher_of(habit, folder, model=None):
    torch.save((model or trained(habit)).state_dict(), path := folder / "net.pt")
    return load_model(path, list(COLOURS), architecture="tests.written:build", args={"habit": habit}, **SETTINGS)[0]


@pytest.mark.parametrize("habit", written.WRITTEN)
def test_gated_sliced_and_exported_agree_and_the_channels_can_go(habit, tmp_path):
    expected = (original := trained(habit))(IMAGES)
    expected = expected["logits"] if habit == "dict" else expected[1] if habit == "tuple" else expected
    teacher = teacher_of(habit, tmp_path, original)
    torch.testing.assert_close(teacher.model(IMAGES), expected, atol=1e-5, rtol=1e-4)
    assert list(teacher.structure.left_whole) == (["0"] if habit == "two_groups" else [])
    assert teacher.structure.has_heads == (habit in ATTENTIONS)

    limits = make_limits(teacher)
    for plan in (limits.smallest_plan(), limits.random_plan(np.random.default_rng(0), 0.5)):
        assert surgery_error(teacher, plan) < 1e-4
    work = count_work(teacher)
    whole, least = (count_macs(work, teacher.structure.fractions(x)) for x in ({}, limits.smallest_plan()))
    assert least < 0.4 * whole
    exported = export_onnx(teacher.pruned(plan))
    for batch_size in (1, 5):
        check_parity(exported, teacher.example(batch_size))
    exported.save(tmp_path / "bundle")
    torch.testing.assert_close(Bundle.open(tmp_path / "bundle").model(IMAGES), exported.model(IMAGES))


@pytest.mark.parametrize("habit", ["flatten", "wide_flatten", "turned_flatten", "ghost", "two_group_norm"])
def test_ranked_and_refitted_a_cut_is_nearer_to_its_teacher(habit, images, tmp_path):
    teacher = teacher_of(habit, tmp_path)
    feed = make_feed(teacher, images)
    damage, inputs = score_units(teacher, feed, ImportanceConfig(samples=64)), feed.batch("test", 0, 32).inputs

    def half(best):
        return teacher.pruned(
            {x: sorted(y.argsort(descending=best)[: len(y) // 2].tolist()) for x, y in damage.items()}
        )

    def error(student):
        return (student.model(*inputs) - teacher.model(*inputs)).square().mean().item()

    good, bad = (refit_layers(teacher, half(x), feed, RefitConfig(rounds=2, samples=64)) for x in (True, False))
    assert error(good) < 0.2 * error(half(True))
    assert error(good) < error(bad)


@pytest.mark.parametrize(("habit", "reader", "unit"), [("einsum", "1.block.out", 8), ("wide_flatten", "3.hidden", 81)])
def test_a_unit_that_nothing_reads_ranks_last(habit, reader, unit, images, tmp_path):
    teacher = teacher_of(habit, tmp_path)
    teacher.model.get_submodule(reader).weight.detach()[:, 2 * unit : 3 * unit] = 0
    ((site, _),) = teacher.structure.by_layer("consumers")[reader]
    assert score_units(teacher, make_feed(teacher, images), ImportanceConfig(samples=64))[site.name].argmin() == 2


def test_the_refit_of_a_wide_layer_is_the_usual_one():
    torch.manual_seed(0)
    usual, by_rows = _Regression(prior := torch.randn(3, 40)), _Regression(prior)
    for inputs, targets in ((torch.randn(10, 40), torch.randn(10, 3)) for _ in range(3)):
        expected = usual.solve(inputs, targets, 0.1)
        torch.testing.assert_close(by_rows.solve_by_rows(inputs, targets, 0.1), expected, atol=1e-4, rtol=1e-4)


def test_a_wide_layer_is_not_whitened(tmp_path):
    teacher = teacher_of("wide_flatten", tmp_path)
    whiten(teacher.model, [teacher.example(4)], "off")
    assert [nn.utils.parametrize.is_parametrized(x) for x in teacher.model[3].children()] == [False, True]


def test_the_arithmetic_of_a_traced_attention_is_counted(tmp_path):
    teacher = teacher_of("products", tmp_path)
    layers = 16 * 48 * 32 + 17 * 32 * (96 + 32) + 32 * 3
    assert count_macs(count_work(teacher), teacher.structure.fractions({})) == layers + 2 * 17 * 17 * 32


def test_only_the_site_whose_width_the_code_computes_with_stays_whole(tmp_path, monkeypatch):
    monkeypatch.setitem(
        written.WRITTEN, "counted", lambda: written.around(written.Through(lambda _, x: x / x.shape[1]))
    )
    teacher = check_supported(teacher_of("counted", tmp_path))
    assert "number of channels" in teacher.structure.left_whole["0"]
    teacher.pruned({"2": [0, 1, 2, 3]}).save(tmp_path / "bundle")
    assert [site.name for site in Bundle.open(tmp_path / "bundle").structure.sites] == ["2"]


def test_two_outputs_that_may_both_be_logits_are_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(written.WRITTEN, "two", lambda: written.pooled(finish=lambda x, _: (x.relu(), x.tanh())))
    with pytest.raises(InputError, match=r"Which of the model's outputs.*0 \(3,\), 1 \(3,\)"):
        teacher_of("two", tmp_path)


@pytest.mark.parametrize("habit", ["weight_norm", "hooked_weight_norm", "encoder"])
def test_a_live_module_is_left_as_it_was(habit):
    expected, names = (model := trained(habit))(IMAGES), list(model.state_dict())
    with lend(model) as name:
        architecture = Architecture(library="python", name=name)
        plain = architecture.made_plain(architecture.build(), (3, 16, 16), 0).build()
    torch.testing.assert_close(copy.deepcopy(plain)(IMAGES), expected)
    torch.testing.assert_close(model(IMAGES), expected)
    assert list(model.state_dict()) == names != list(plain.state_dict())


def test_torchvisions_vit_loses_heads():
    from torchvision.models import VisionTransformer

    with lend(original := VisionTransformer(16, 4, 2, 4, 32, 64, num_classes=3).eval()) as name:
        nn.init.normal_(original.heads.head.weight)
        teacher = check_supported(load_model(name, list(COLOURS), **SETTINGS)[0])
        torch.testing.assert_close(teacher.model(IMAGES), original(IMAGES))
        assert ([x.size for x in teacher.structure.sites if x.kind == "heads"], teacher.spec.whole) == ([4, 4], {})
