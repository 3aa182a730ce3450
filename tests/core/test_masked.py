import math

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from slimgate.core import InputError
from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.config.options import MaskedConfig
from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import Batch, Inputs
from slimgate.core.data.images import Preprocessing
from slimgate.core.models.architecture import Architecture
from slimgate.core.run import option_stages, stages
from slimgate.core.toolbox import patch_recovery
from slimgate.core.toolbox.patch_recovery import MaskedRecovery
from tests.support import (
    HUGGING_FACE,
    bundle_of,
    interrupt_at,
    make_data,
    make_feed,
    make_limits,
    make_teacher,
    same_weights,
)

CPU, LOOP = torch.device("cpu"), FinetuneConfig(batch_size=8, mixed_precision="off", checkpoint_every=4)


class Brightest(nn.Module):
    """Names each patch of 8 pixels by its strongest colour."""

    def forward(self, pixels):
        assert pixels.min() >= 0 and pixels.max() <= 1
        return nn.functional.avg_pool2d(pixels, 8).argmax(1)


@pytest.fixture(scope="module")
def vit():
    teacher = make_teacher("vit")
    return teacher, teacher.pruned(make_limits(teacher, min_keep=0.6, max_dropped_blocks=0).smallest_plan())


def recover(vit, images, checkpoint=None, data=None, **settings):
    masked = MaskedConfig(**{"mode": "before", "steps": 3} | settings)
    return option_stages.recover_masked(*vit, data or make_data(images), LOOP, masked, checkpoint)


ROOT_5 = math.sqrt(5)


@pytest.mark.parametrize(
    ("settings", "left_patch"),
    [
        ({"normalise": "none"}, [0, 2, 0, 2, 4, 6, 4, 6]),
        ({"normalise": "none", "denormalise": True}, [1, 2, 1, 2, 10, 14, 10, 14]),
        # The patch has the mean 3 and the variance 5.
        ({"normalise": "patch"}, [x / ROOT_5 for x in (-3, -1, -3, -1, 1, 3, 1, 3)]),
        # The channels have the means 3 and 7, and the variance 5.
        ({"normalise": "channel"}, [x / ROOT_5 for x in (-3, -1, -3, -1, -3, -1, -3, -1)]),
        # The image has the mean 5 and the variance 9.
        ({"normalise": "layer_norm"}, [x / 3 for x in (-5, -3, -5, -3, -1, 1, -1, 1)]),
    ],
    ids=str,
)
def test_pixel_targets_are_those_worked_out_by_hand(settings, left_patch):
    image = torch.tensor([[[[0.0, 2, 4, 6]] * 2, [[4.0, 6, 8, 10]] * 2]])
    usual = {"image_size": 2, "crop_pct": 1, "crop_mode": "center", "interpolation": "bilinear"}
    preprocessing, config = (
        Preprocessing(mean=[1, 2], std=[0.5, 2], **usual),
        MaskedConfig(mode="before", target="pixels", **settings),
    )
    targets = patch_recovery.pixel_targets(image, patch_recovery.Patching("", "", 2, 0), preprocessing, config)
    assert targets.shape == (1, 2, 8)
    assert targets[0, 0].tolist() == pytest.approx(left_patch, abs=1e-5)


@pytest.mark.parametrize("block_size", [1, 2])
def test_each_sample_hides_its_own_share_in_whole_blocks(block_size):
    torch.manual_seed(0)
    hidden = patch_recovery.hide(20, 8, MaskedConfig(mode="before", ratio=0.25, block_size=block_size), CPU)
    covered = torch.zeros(20, 64).scatter(1, hidden, 1.0).reshape(20, 1, 8, 8)
    assert covered.sum((1, 2, 3)).tolist() == [16] * 20
    assert len(covered.unique(dim=0)) > 15
    assert (set(nn.functional.avg_pool2d(covered, 2).unique().tolist()) == {0, 1}) == (block_size == 2)


def test_the_student_sees_nothing_of_a_hidden_patch(vit, images, monkeypatch):
    feed = make_feed(vit[0], images)
    objective = MaskedRecovery(*vit, feed, LOOP, MaskedConfig(mode="before", target="pixels"))
    monkeypatch.setattr(patch_recovery, "hide", lambda *_: torch.tensor([[1]]))
    outputs = []
    objective.model.register_forward_hook(lambda *call: outputs.append(call[2]))
    for rows, columns in ((slice(0), slice(0)), (slice(0, 8), slice(8, 16)), (slice(8, 16), slice(0, 8))):
        pixels = vit[0].example(1).tensors["images"]
        pixels[..., rows, columns] += 5
        objective.losses(Batch(Inputs({"images": pixels}), None))
    untouched, hidden, visible = outputs
    assert torch.equal(hidden, untouched) and not torch.allclose(visible, untouched)


def test_it_learns_the_ids_of_a_tokenizer_without_labels_and_leaves_no_head(vit, images):
    data = make_data(images / "red")
    assert not data.classes
    student, history = recover(vit, images, data=data, steps=40, tokenizer=f"{__name__}:Brightest", vocabulary=3)
    assert history.curves["masked_token_accuracy"][-1][1] > 0.9
    assert history.curves["masked_tokens"][-1][1] < 0.5 * math.log(3)
    assert history.curves["masked_latents"][-1][1] < history.curves["masked_latents"][0][1]
    assert "kd" not in history.curves
    assert student.model.state_dict().keys() == vit[1].model.state_dict().keys()
    assert not same_weights(student.model, vit[1].model)


def test_a_codebook_names_patches_by_their_nearest_centre():
    latents = torch.tensor([[[0.0, 0], [9, 9], [0, 1], [9, 8]]])
    first, second, third, fourth = patch_recovery.codebook_ids([latents], 2, 0, CPU)(None, latents)[0].tolist()
    assert first == third != second == fourth


def test_stored_ids_go_with_their_images(vit, images, tmp_path):
    data = make_data(images).model_copy(update={"augment": Augmentation(min_crop=1, flip=False)})
    ids = {x.name: torch.full((16,), data.classes.index(x.label)) for x in data.train.samples}
    save_file(ids, tmp_path / "ids")
    settings = {"data": data, "token_ids": str(tmp_path / "ids"), "steps": 40}
    assert recover(vit, images, vocabulary=3, **settings)[1].curves["masked_token_accuracy"][-1][1] > 0.9
    with pytest.raises(InputError, match="ids from 0 to 2"):
        recover(vit, images, vocabulary=2, **settings)


@pytest.mark.parametrize(
    "setting", [{"ratio": 0.7}, {"block_size": 2}, {"weight": 2}, {"latent_weight": 0}, {"latent_loss": "kl"}], ids=str
)
def test_every_setting_has_an_effect(vit, images, setting):
    changed, usual = (recover(vit, images, target="pixels", **x)[1].curves["loss"] for x in (setting, {}))
    assert changed != usual


def test_beside_distillation_each_loss_is_logged_apart_on_a_hugging_face_vit(images):
    teacher = bundle_of(Architecture(library="transformers", name="vit", args=HUGGING_FACE["vit"]))
    student = teacher.pruned(make_limits(teacher, min_keep=0.6).smallest_plan())
    masked = MaskedConfig(mode="beside", vocabulary=8)
    curves = stages.kd_finetune(teacher, student, make_data(images), LOOP.lasting(2), masked)[1].curves
    parts = [curves[name][0][1] for name in ("kd", "labels", "features", "masked_tokens", "masked_latents")]
    assert sum(parts) == pytest.approx(curves["loss"][0][1], rel=1e-4)


def test_a_resumed_recovery_equals_an_uninterrupted_one(vit, images, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, MaskedRecovery, 5)
        recover(vit, images, tmp_path / "state", steps=7, vocabulary=8)
    resumed, straight = (recover(vit, images, path, steps=7, vocabulary=8) for path in (tmp_path / "state", None))
    assert same_weights(resumed[0].model, straight[0].model)


@pytest.mark.parametrize("kind", ["basic", "swin", "convnext"])
def test_a_model_without_a_token_for_each_patch_is_refused(kind):
    with pytest.raises(InputError, match="needs a plain ViT"):
        patch_recovery.Patching.of(make_teacher(kind))
