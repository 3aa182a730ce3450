"""Recover a ViT by predicting patches that are hidden from it. The heads for that stay behind."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log
from slimgate.core.config.options import MaskedConfig
from slimgate.core.config.recipe import FinetuneConfig
from slimgate.core.data.batch import IMAGES, Batch, Inputs
from slimgate.core.data.images import Preprocessing
from slimgate.core.distributed import ranks
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.feed import Feed
from slimgate.core.structure.hooks import on_outputs
from slimgate.core.structure.sites import without
from slimgate.core.toolbox import patches
from slimgate.core.training.distill import Distillation
from slimgate.core.training.losses import feature_loss

_FRESH_RATE = 2e-3
_CODEBOOK_IMAGES = 256
_REPORT_EVERY = 10


def recover(
    teacher: Bundle, student: Bundle, feed: Feed, config: FinetuneConfig, masked: MaskedConfig, checkpoint: Path | None
) -> tuple[Bundle, Journal]:
    if student.is_whole:
        log.info("Nothing was pruned, so there is nothing to recover.")
        return student, Journal(summary={"steps": 0})
    return MaskedRecovery(teacher, student, feed, config, masked).run(checkpoint)


class MaskedRecovery(Distillation):
    """Beside distillation, or alone before it. Alone, it uses no labels and keeps its last state."""

    def __init__(
        self, teacher: Bundle, student: Bundle, feed: Feed, config: FinetuneConfig, masked: MaskedConfig
    ) -> None:
        super().__init__(teacher, student, feed, config)
        self._masked, self._patching = masked, patches.Patching.of(teacher)
        if masked.mode == "before":
            self.name, self.keeps_best = "masked", False
        self._targets = self._choose_targets(teacher)
        self._needs_teacher = masked.latent_weight or self._has_codebook
        embedding = teacher.model.get_parameter(f"{self._patching.embedding}.weight")
        kept = without(torch.eye(len(embedding)), 1, self._removed.get(self._patching.last_block))
        self._heads = _Heads(kept, masked.vocabulary if masked.target == "tokens" else embedding[0].numel())
        self.module.append(self._heads.to(feed.device))
        self._hits: list[torch.Tensor] = []

    @property
    def _has_codebook(self) -> bool:
        return self._masked.target == "tokens" and not (self._masked.tokenizer or self._masked.token_ids)

    def _choose_targets(self, teacher: Bundle) -> patches.Targets:
        masked, feed, patching, preprocessing = self._masked, self._feed, self._patching, teacher.spec.preprocessing
        if self._has_codebook:
            images = feed.inputs("codebook", feed.effort.count("auto", _CODEBOOK_IMAGES, least=64))
            return patches.codebook_ids(map(self._teacher_latents, images), masked.vocabulary, feed.seed, feed.device)
        if masked.token_ids:
            return patches.stored_ids(feed.data.train, patching, masked, feed.device)
        if masked.tokenizer:
            return patches.tokenizer_ids(teacher, patching, masked, feed.device)
        assert isinstance(preprocessing, Preprocessing)
        return lambda batch, _: patches.pixel_targets(batch.inputs.tensors[IMAGES], patching, preprocessing, masked)

    def parameter_groups(self) -> list[dict[str, Any]]:
        heads = {"params": list(self._heads.parameters()), "lr": _FRESH_RATE, "weight_decay": 0.0}
        return [*super().parameter_groups(), heads]

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        self._hits.clear()

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        masked, patching, seen = self._masked, self._patching, dict[str, torch.Tensor]()
        if masked.mode == "beside":
            with on_outputs(self._teacher, [patching.last_block], seen.__setitem__):
                losses = super().losses(batch)
            wanted: torch.Tensor | None = patching.latents(seen[patching.last_block])
        else:
            losses, wanted = {}, self._teacher_latents(batch.inputs) if self._needs_teacher else None

        hidden = patches.hide(len(batch), patching.grid, masked, self._feed.device)
        rows = torch.arange(len(batch), device=hidden.device)[:, None]
        with (
            on_outputs(self.model, [patching.embedding], lambda _, tokens: self._heads.cover(tokens, hidden)),
            on_outputs(self.model, [patching.last_block], seen.__setitem__),
        ):
            self.model(*batch.inputs)
        given = patching.latents(seen[patching.last_block])[rows, hidden]
        with torch.no_grad():
            targets = self._targets(batch, wanted)[rows, hidden]

        answers = self._heads.answer(given).float()
        if masked.target == "pixels":
            losses["masked_pixels"] = masked.weight * functional.mse_loss(answers, targets)
        else:
            losses["masked_tokens"] = masked.weight * functional.cross_entropy(answers.flatten(0, 1), targets.flatten())
            self._hits.append(answers.argmax(2) == targets)
        if masked.latent_weight and wanted is not None:
            distance = feature_loss(self._heads.latent(given), wanted[rows, hidden], masked.latent_loss, None)
            losses["masked_latents"] = masked.latent_weight * distance
        return losses

    def end_step(self, step: int) -> dict[str, float]:
        figures = super().end_step(step)
        if self._hits and (figures or (step + 1) % _REPORT_EVERY == 0):
            figures["masked_token_accuracy"] = ranks.mean(torch.cat(self._hits).float().mean()).item()
        return figures

    @torch.no_grad()
    def _teacher_latents(self, inputs: Inputs) -> torch.Tensor:
        seen: dict[str, torch.Tensor] = {}
        with on_outputs(self._teacher, [self._patching.last_block], seen.__setitem__):
            self._teacher(*inputs)
        return self._patching.latents(seen[self._patching.last_block])


class _Heads(nn.Module):
    def __init__(self, kept: torch.Tensor, answers: int) -> None:
        """`kept` maps the student's channels to their places among the teacher's."""
        super().__init__()
        teacher_width, width = kept.shape
        self.token = nn.Parameter(torch.zeros(width))
        self.answer, self.latent = nn.Linear(width, answers), nn.Linear(width, teacher_width)
        # Random heads would first send noise into the student.
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        self.latent.weight.detach().copy_(kept)

    def cover(self, tokens: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Of (batch, channel, row, column). The model adds the positions afterwards."""
        covered = torch.zeros_like(tokens[:, 0].flatten(1), dtype=torch.bool).scatter(1, hidden, True)
        return torch.where(covered.reshape(tokens[:, :1].shape), self.token.to(tokens)[:, None, None], tokens)
