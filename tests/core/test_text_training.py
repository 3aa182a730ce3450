"""Padding counts nowhere, and a language model's logits never exist all at once."""

import numpy as np
import pytest
import torch

from slimgate.core.config.loops import FinetuneConfig, RefitConfig
from slimgate.core.config.recipe import ImportanceConfig
from slimgate.core.data.batch import Inputs
from slimgate.core.data.tokens import Tokenization
from slimgate.core.feeding.inference import predict
from slimgate.core.measure.evaluation import Judge
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.refit import refit_layers
from slimgate.core.structure.layers import on_outputs
from slimgate.core.training.distill import finetune
from slimgate.core.training.losses import feature_loss, logit_losses
from tests.support import IMAGE_TASK, make_feed, make_limits
from tests.texts import WORDS, text_teacher, write_prose, write_reviews


def cut_of(teacher):
    return teacher.pruned(make_limits(teacher, max_dropped_blocks=0).random_plan(np.random.default_rng(0), 0.6))


def test_what_stands_in_the_padding_changes_no_importance_refit_or_loss(tmp_path, monkeypatch):
    teacher = text_teacher(tmp_path, "bert")
    reviews, pad = write_reviews(tmp_path / "a.csv"), Tokenization.pad

    def results():
        feed = make_feed(teacher, reviews)
        refitted = refit_layers(teacher, cut_of(teacher), feed, RefitConfig(rounds=1, samples=128))
        _, history = finetune(teacher, refitted, feed, FinetuneConfig(steps=3, accumulation=2, mixed_precision="off"))
        curves = {name: history.curves[name][-1][1] for name in ("kd", "features", "gradient_norm")}
        return score_units(teacher, feed, ImportanceConfig(samples=64)), refitted.model.state_dict(), curves

    usual = results()
    monkeypatch.setattr(Tokenization, "pad", lambda self, *args: pad(self.model_copy(update={"pad_id": 20}), *args))
    torch.testing.assert_close(results(), usual)


@pytest.mark.parametrize("kind", ["mse", "kl"])
def test_the_feature_loss_skips_padding_and_is_not_ruled_by_a_huge_token(kind):
    student, teacher = torch.randn(2, 1, 5, 8, generator=torch.Generator().manual_seed(0))
    expected, mask = feature_loss(student[:, :3], teacher[:, :3], kind, None), torch.arange(5)[None] < 3
    sizes = torch.tensor([1000.0, 1, 1, 1, 1])[:, None]
    torch.testing.assert_close(feature_loss(sizes * student, sizes * teacher, kind, mask), expected)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_refit_recovers_much_of_a_random_cut_and_distillation_adds_to_it(kind, tmp_path):
    teacher = text_teacher(tmp_path, kind)
    feed = make_feed(teacher, write_reviews(tmp_path / "a.csv") if kind == "bert" else write_prose(tmp_path / "a.txt"))
    refitted = refit_layers(teacher, cut_of(teacher), feed, RefitConfig(rounds=1, samples=128))
    tuned, _ = finetune(teacher, refitted, feed, FinetuneConfig(steps=30, label_loss=0))
    cut, fitted, distilled = (Judge(teacher, feed)(x.model).kl for x in (cut_of(teacher), refitted, tuned))
    assert (
        distilled < fitted < (0.6 if kind == "bert" else 0.5) * cut
    )  # BERT's stream is cut too, and its norms with it.
    assert torch.equal(*(x.model.model.get_input_embeddings().weight for x in (tuned, cut_of(teacher))))


def test_token_losses_in_chunks_equal_those_of_all_logits_and_so_do_their_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr("slimgate.core.feeding.inference._LOGITS_AT_ONCE", 5 * len(WORDS))
    teacher = text_teacher(tmp_path, "llama")
    student, inputs = cut_of(teacher).model, teacher.example(3, ragged=True)
    real = inputs.mask[:, 1:]
    targets = inputs.tensors["input_ids"][:, 1:][real]
    with torch.no_grad():
        expected, all_expected = predict(teacher.model, inputs), teacher.model(*inputs)[:, :-1][real]

    rows = []
    with on_outputs(student, ["model.lm_head"], lambda _, y: rows.append(len(y))):
        losses = logit_losses(IMAGE_TASK, predict(student, inputs), expected, 2.0, 0, 0.5, targets)
    assert (max(rows), sum(rows)) == (5, len(targets))
    logits = student(*inputs)[:, :-1][real]
    plain = {
        "kd": IMAGE_TASK.divergence(logits, all_expected, 2.0),
        "labels": 0.5 * torch.nn.functional.cross_entropy(logits, targets),
    }
    torch.testing.assert_close(losses, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(sum(x.values()), list(student.parameters())) for x in (losses, plain))
    )


def test_a_part_of_a_batch_sheds_the_padding_that_it_does_not_need():
    mask = torch.tensor([[1, 1, 1], [1, 0, 0]])
    assert [part.mask.shape[1] for part in Inputs({"input_ids": mask, "attention_mask": mask}).each()] == [3, 1]
