import copy

import pytest
import torch
from torch import nn

from slimgate.core.config.loops import FinetuneConfig, LoopConfig
from slimgate.core.feeding.inference import rebase_batchnorm, recalibrate_batchnorm
from slimgate.core.measure.evaluation import Judge
from slimgate.core.training.checkpoint import load_checkpoint
from slimgate.core.training.distill import Distillation, finetune
from slimgate.core.training.loop import Objective, train
from slimgate.core.training.losses import feature_loss
from slimgate.core.training.schedule import learning_rate_factor, weight_groups
from tests.support import IMAGE_TASK, interrupt_at, make_feed, make_limits, make_teacher, same_weights


class Probe(Objective):
    """A linear classifier, whose loss a test can scale by step."""

    name = "probe"

    def __init__(self, config, scale=lambda step: 1.0, dropout=0.0):
        torch.manual_seed(0)
        self.module = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(dropout), nn.Linear(12, 3))
        self.config, self.scale = config, scale

    def parameter_groups(self):
        return weight_groups(self.module, self.config, 0.01)

    def begin_step(self, step):
        self.step = step

    def losses(self, batch):
        loss = nn.functional.cross_entropy(self.module(*batch.inputs).float(), batch.labels)
        return {"labels": self.scale(self.step) * loss}


def run(feed, checkpoint=None, scale=lambda step: 1.0, dropout=0.0, **settings):
    config = LoopConfig(**{"steps": 12, "mixed_precision": "off", "checkpoint_every": 4} | settings)
    objective = Probe(config, scale, dropout)
    return objective.module, train(objective, feed, config, checkpoint)


@pytest.mark.parametrize("decay", ["cosine", "linear"])
def test_the_schedule_rises_peaks_and_reaches_its_last_value(decay):
    factors = [learning_rate_factor(step, 100, 0.1, decay) for step in range(100)]
    assert factors[:11] == sorted(set(factors[:11]))
    assert factors[10:] == sorted(set(factors[10:]), reverse=True)
    assert (factors[10], factors[-1]) == pytest.approx((1, 0.01))


def test_accumulation_equals_the_large_batch_when_parts_are_uneven(feed):
    (whole, history), (parts, parts_history) = (run(feed, batch_size=7), run(feed, batch_size=7, accumulation=3))
    torch.testing.assert_close(parts.state_dict(), whole.state_dict())
    for name in ("loss", "gradient_norm"):
        assert dict(parts_history.curves[name]) == pytest.approx(dict(history.curves[name]), rel=1e-4)


def test_fp16_gradients_are_unscaled_before_they_are_clipped(feed):
    (_, plain), (_, scaled) = (run(feed, scale=lambda _: 0.1, steps=1, mixed_precision=m) for m in ("off", "fp16"))
    assert scaled.curves["gradient_norm"][0][1] == pytest.approx(plain.curves["gradient_norm"][0][1], rel=0.01)


def test_a_non_finite_loss_stops_the_run_and_resuming_equals_no_interruption(feed, tmp_path, messages):
    checkpoint = tmp_path / "state.safetensors"
    with pytest.raises(FloatingPointError, match="step 11"):
        run(feed, checkpoint, scale=lambda step: torch.nan if step == 10 else 1.0, dropout=0.3)
    assert load_checkpoint(checkpoint)["done"] == 8
    (resumed, resumed_history), (straight, history) = (run(feed, checkpoint, dropout=0.3), run(feed, dropout=0.3))
    assert "Resuming probe at step 8" in messages.text
    assert same_weights(resumed, straight)
    assert resumed_history == history


@pytest.mark.parametrize(("saved", "resumed"), [("bf16", "fp16"), ("fp16", "bf16"), ("fp16", "fp16")])
def test_a_checkpoint_resumes_on_a_card_with_the_other_half_precision(saved, resumed, feed, tmp_path, messages):
    checkpoint, loud = tmp_path / "state.safetensors", lambda step: 1e4 if step == 0 else 0.1
    run(feed, checkpoint, loud, mixed_precision=saved)
    model, _ = run(feed, checkpoint, loud, mixed_precision=resumed, checkpoint_every=10)
    assert "Resuming probe at step 8" in messages.text
    # The first step overflows in fp16, which halves the scale. Only a run that stays in fp16 inherits that.
    scale = None if resumed == "bf16" else 2**15 if saved == "fp16" else 2**16
    assert load_checkpoint(checkpoint)["scaler"].get("scale") == scale
    straight, _ = run(feed, scale=loud, mixed_precision=saved)
    torch.testing.assert_close(model.state_dict(), straight.state_dict(), atol=1e-3, rtol=0)


def test_one_flipped_bit_in_a_checkpoint_is_noticed(feed, tmp_path, messages):
    checkpoint = tmp_path / "state.safetensors"
    run(feed, checkpoint)
    assert load_checkpoint(checkpoint)["done"] == 8
    content = bytearray(checkpoint.read_bytes())
    content[-1] ^= 1
    checkpoint.write_bytes(content)
    assert load_checkpoint(checkpoint) is None
    assert "damaged" in messages.text


def test_a_damaged_checkpoint_starts_the_stage_again(feed, tmp_path, messages):
    (tmp_path / "state").write_bytes(b"cut short")
    assert same_weights(run(feed, tmp_path / "state")[0], run(feed)[0])
    assert "damaged" in messages.text


def test_zero_gradients_warn_once(feed, messages):
    run(feed, scale=lambda _: 0.0)
    assert messages.text.count("gradients of probe are zero") == 1


def test_steps_cap_the_epochs(feed):
    assert run(feed, epochs=1, batch_size=feed.size // 3)[1].summary["steps"] == 3
    assert run(feed, epochs=100)[1].summary["steps"] == 12


@pytest.mark.parametrize(
    "setting",
    [
        {"batch_size": 5},
        {"learning_rate": 0.1},
        {"weight_decay": 0.5},
        {"warmup": 0.5},
        {"decay": "linear"},
        {"clip_norm": 0.01},
        {"mixed_precision": "bf16"},
    ],
    ids=str,
)
def test_every_loop_setting_has_an_effect(feed, setting):
    assert not same_weights(run(feed, **setting)[0], run(feed)[0])


def test_kl_is_a_mean_over_samples():
    student, teacher = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log()
    assert IMAGE_TASK.divergence(student, teacher, 1).item() == pytest.approx(0.368064, abs=1e-5)
    assert IMAGE_TASK.divergence(student.repeat(7, 1), teacher.repeat(7, 1), 1).item() == pytest.approx(
        0.368064, abs=1e-5
    )


@pytest.mark.parametrize("kind", ["mse", "kl"])
def test_feature_losses_ignore_the_scale_of_a_layer(kind):
    student, teacher = torch.randn(2, 2, 8, 3, 3, generator=torch.Generator().manual_seed(0))
    assert feature_loss(teacher, teacher, kind, None).item() == pytest.approx(0, abs=1e-6)
    assert feature_loss(student, teacher, kind, None) > 0.1
    torch.testing.assert_close(
        feature_loss(50 * student, 50 * teacher, kind, None), feature_loss(student, teacher, kind, None)
    )


def test_recalibration_resets_statistics_with_dropout_off_and_restores_the_mode():
    model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm2d(1)).train()
    model[1].running_mean.fill_(100)
    model[1].eval()
    recalibrate_batchnorm(model, [[torch.full((4, 1, 2, 2), value)] for value in (1.0, 3.0)])
    assert (model[1].running_mean.item(), model[1].running_var.item()) == (2, 0)
    assert (model[0].training, model[1].training, model[1].momentum) == (True, False, 0.1)


def test_rebasing_moves_the_statistics_but_not_the_function(teacher):
    model, inputs = copy.deepcopy(teacher.model), teacher.example(16)
    rebase_batchnorm(model, [inputs])
    torch.testing.assert_close(model(*inputs), teacher.model(*inputs), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.bn1.running_mean, model.conv1(*inputs).mean((0, 2, 3)))


def distil(teacher, feed, checkpoint=None, **settings):
    student = teacher.pruned(make_limits(teacher, min_keep=0.7, max_dropped_blocks=0).smallest_plan())
    config = FinetuneConfig(**{"steps": 4, "batch_size": 8, "mixed_precision": "off"} | settings)
    return student, *finetune(teacher, student, feed, config, checkpoint)


@pytest.mark.parametrize("kind", ["basic", "vit"])
def test_distillation_closes_the_gap_and_changes_no_input(kind, images):
    teacher = make_teacher(kind)
    feed, before = make_feed(teacher, images), copy.deepcopy(teacher.model)
    student, tuned, history = distil(teacher, feed, steps=40, learning_rate=2e-3, validate_every=20, label_loss=0)
    judge = Judge(teacher, feed)
    assert judge(tuned.model).kl < 0.5 * judge(student.model).kl
    assert history.summary["holdout_kl"] == pytest.approx(judge(tuned.model).kl, rel=0.1, abs=1e-3)
    assert history.curves["temperature"][-1] == (40, FinetuneConfig().final_temperature)
    assert same_weights(teacher.model, before)
    for (name, buffer), old in zip(tuned.model.named_buffers(), student.model.buffers(), strict=True):
        assert torch.equal(buffer, old), name


def test_a_harmful_fine_tune_returns_what_went_in(teacher, feed, monkeypatch):
    losses = Distillation.losses
    monkeypatch.setattr(Distillation, "losses", lambda self, batch: {"harm": -losses(self, batch)["kd"]})
    student, tuned, history = distil(teacher, feed, label_loss=0)
    assert history.summary["best_step"] == 0
    assert same_weights(tuned.model, student.model)


def test_validation_does_not_follow_the_temperature(teacher, feed):
    cold, hot = (distil(teacher, feed, temperature=value)[2].curves["holdout_loss"] for value in (1, 9))
    assert dict(cold)[0] == dict(hot)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0.5},
        {"final_temperature": 0.5},
        {"logit_mse": 3},
        {"features": 0},
        {"feature_loss": "kl"},
        {"label_loss": 0},
        {"whiten": False},
        {"batchnorm": "recalibrate"},
    ],
    ids=str,
)
def test_every_distillation_setting_has_an_effect(teacher, feed, setting):
    assert distil(teacher, feed, **setting)[2].curves["loss"] != distil(teacher, feed)[2].curves["loss"]


@pytest.mark.parametrize("batchnorm", ["frozen", "recalibrate"])
def test_a_resumed_distillation_equals_an_uninterrupted_one(teacher, feed, tmp_path, monkeypatch, batchnorm):
    settings = {"steps": 9, "checkpoint_every": 3, "validate_every": 2, "batchnorm": batchnorm}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, Distillation, 7)
        distil(teacher, feed, tmp_path / "state", **settings)
    (_, resumed, history), (_, straight, straight_history) = (
        distil(teacher, feed, path, **settings) for path in (tmp_path / "state", None)
    )
    assert same_weights(resumed.model, straight.model)
    assert history == straight_history
