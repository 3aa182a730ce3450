"""Recover a ViT by predicting patches that are hidden from it. The heads for that stay behind."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.base.errors import InputError
from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log
from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.config.options import CODEBOOK_PATCHES, MaskedConfig
from slimgate.core.data.batch import IMAGES, Batch, Inputs
from slimgate.core.data.dataset import Split
from slimgate.core.data.images import Preprocessing
from slimgate.core.distributed import ranks
from slimgate.core.feeding.feed import Feed
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.libraries import own_module
from slimgate.core.structure.layers import on_outputs, weighted_layers
from slimgate.core.structure.sites import without
from slimgate.core.toolbox.tensor_files import read_tensors
from slimgate.core.training.distill import Distillation
from slimgate.core.training.losses import feature_loss

# Takes a batch and the teacher's latents, if it needs those. Gives a target for each (sample, patch).
Targets = Callable[[Batch, torch.Tensor | None], torch.Tensor]

_EPSILON = 1e-6
_FRESH_RATE = 2e-3
_CODEBOOK_IMAGES = 256
_REPORT_EVERY = 10


@dataclass(frozen=True)
class Patching:
    embedding: str  # The convolution that turns patches into tokens.
    last_block: str
    side: int  # A patch is so many pixels wide.
    grid: int  # Patches along each side of the image.

    @classmethod
    def of(cls, teacher: Bundle) -> "Patching":
        name, first = next(iter(weighted_layers(teacher.model).items()))
        taps, seen = teacher.structure.taps, dict[str, torch.Tensor]()
        if isinstance(first, nn.Conv2d) and first.kernel_size == first.stride and teacher.structure.has_heads and taps:
            with torch.no_grad(), on_outputs(teacher.model, [name, taps[-1]], seen.__setitem__):
                teacher.model(*teacher.example(1))
            grid = seen[name].shape[-1]
            if seen[taps[-1]].ndim == 3 and seen[taps[-1]].shape[1] >= grid**2:
                return cls(name, taps[-1], first.stride[0], grid)
        raise InputError("masked.mode needs a plain ViT or DeiT, which keeps a token for each patch to its last block.")

    def latents(self, tokens: torch.Tensor) -> torch.Tensor:
        """Without the class tokens, which come first, and normalised, as a few patches would outweigh the rest."""
        return functional.layer_norm(tokens[:, -(self.grid**2) :].float(), tokens.shape[-1:])


def hide(samples: int, grid: int, config: MaskedConfig, device: torch.device) -> torch.Tensor:
    """The numbers of the hidden patches, as many for each sample. The last block may be cut short."""
    blocks = math.ceil(grid / config.block_size)
    block_of = torch.arange(grid, device=device) // config.block_size
    noise = ranks.uniform(samples, blocks, blocks, device=device)[:, block_of][:, :, block_of].flatten(1)
    return noise.argsort(dim=1, stable=True)[:, : min(max(1, round(config.ratio * grid**2)), grid**2 - 1)]


def pixel_targets(
    images: torch.Tensor, patching: Patching, preprocessing: Preprocessing, config: MaskedConfig
) -> torch.Tensor:
    def standardised(values: torch.Tensor, *dims: int) -> torch.Tensor:
        variance, mean = torch.var_mean(values, dims, correction=0, keepdim=True)
        return (values - mean) / (variance + _EPSILON).sqrt()

    images = _zero_to_one(images, preprocessing) if config.denormalise else images
    if config.normalise in ("channel", "layer_norm"):
        images = standardised(images, 2, 3) if config.normalise == "channel" else standardised(images, 1, 2, 3)
    patches = functional.unfold(images, patching.side, stride=patching.side).transpose(1, 2)
    return standardised(patches, 2) if config.normalise == "patch" else patches


def codebook_ids(latents: Iterable[torch.Tensor], vocabulary: int, seed: int, device: torch.device) -> Targets:
    """Each patch is named by the nearest centre of the teacher's latents."""
    from sklearn.cluster import KMeans  # A second of import time.

    rows = torch.cat([batch.flatten(0, 1).cpu() for batch in latents])
    if len(rows) < vocabulary:
        raise InputError(f"masked.vocabulary is {vocabulary}, but there are only {len(rows)} patches to find it in.")
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:CODEBOOK_PATCHES]]
    fitted = ranks.from_first(
        lambda: KMeans(vocabulary, max_iter=30, random_state=seed).fit(rows).cluster_centers_.tolist()
    )
    centres = torch.tensor(fitted, device=device)

    def nearest(_: Batch, latents: torch.Tensor | None) -> torch.Tensor:
        assert latents is not None
        with torch.autocast(device.type, enabled=False):
            return torch.cdist(latents, centres[None]).argmin(2)

    return nearest


def tokenizer_ids(teacher: Bundle, patching: Patching, config: MaskedConfig, device: torch.device) -> Targets:
    tokenizer, preprocessing = own_module.build(str(config.tokenizer), {}).eval().to(device), teacher.spec.preprocessing
    assert isinstance(preprocessing, Preprocessing)

    def tokenize(batch: Batch, _: torch.Tensor | None) -> torch.Tensor:
        with torch.autocast(device.type, enabled=False):
            return tokenizer(_zero_to_one(batch.inputs.tensors[IMAGES], preprocessing).clamp(0, 1)).flatten(1).long()

    with torch.no_grad():
        trial = tokenize(Batch(teacher.example(2).to(device), None), None)
    if trial.shape[1] != patching.grid**2:
        raise InputError(f"{config.tokenizer} gives {trial.shape[1]} ids for an image of {patching.grid**2} patches.")
    _check_range(trial, str(config.tokenizer), config.vocabulary)
    return tokenize


def stored_ids(split: Split, patching: Patching, config: MaskedConfig, device: torch.device) -> Targets:
    found = read_tensors(str(config.token_ids), {sample.name: (patching.grid**2,) for sample in split.samples})
    ids = torch.stack([found[sample.name] for sample in split.samples]).long()
    _check_range(ids, str(config.token_ids), config.vocabulary)
    return lambda batch, _: ids[batch.indices].to(device)


def _check_range(ids: torch.Tensor, source: str, vocabulary: int) -> None:
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise InputError(f"{source} has ids from {ids.min()} to {ids.max()}, but masked.vocabulary is {vocabulary}.")


def _zero_to_one(images: torch.Tensor, preprocessing: Preprocessing) -> torch.Tensor:
    mean, std = (images.new_tensor(values)[:, None, None] for values in (preprocessing.mean, preprocessing.std))
    return images * std + mean


def recover(
    teacher: Bundle, student: Bundle, feed: Feed, config: FinetuneConfig, masked: MaskedConfig, checkpoint: Path | None
) -> tuple[Bundle, Journal]:
    if student.is_whole:
        log.info("Nothing was pruned, so there is nothing to recover.")
        return student, Journal(summary={"steps": 0})
    return MaskedRecovery(teacher, student, feed, config, masked).run(checkpoint)


class MaskedRecovery(Distillation):
    """Trains on images with masked patches, beside distillation or alone before it.

    Alone, it uses no labels and keeps its last state.
    """

    def __init__(
        self, teacher: Bundle, student: Bundle, feed: Feed, config: FinetuneConfig, masked: MaskedConfig
    ) -> None:
        super().__init__(teacher, student, feed, config)
        self._masked, self._patching = masked, Patching.of(teacher)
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

    def _choose_targets(self, teacher: Bundle) -> Targets:
        masked, feed, patching, preprocessing = self._masked, self._feed, self._patching, teacher.spec.preprocessing
        if self._has_codebook:
            images = feed.inputs("codebook", feed.effort.count("auto", _CODEBOOK_IMAGES, least=64))
            latents = [self._teacher_latents(inputs).cpu() for inputs in images]
            return codebook_ids(latents, masked.vocabulary, feed.seed, feed.device)
        if masked.token_ids:
            return stored_ids(feed.data.train, patching, masked, feed.device)
        if masked.tokenizer:
            return tokenizer_ids(teacher, patching, masked, feed.device)
        assert isinstance(preprocessing, Preprocessing)
        return lambda batch, _: pixel_targets(batch.inputs.tensors[IMAGES], patching, preprocessing, masked)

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

        hidden = hide(len(batch), patching.grid, masked, self._feed.device)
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
        """Puts the mask token in place of the hidden patches of (batch, channel, row, column).

        The model adds the positions afterwards.
        """
        covered = torch.zeros_like(tokens[:, 0].flatten(1), dtype=torch.bool).scatter(1, hidden, True)
        return torch.where(covered.reshape(tokens[:, :1].shape), self.token.to(tokens)[:, None, None], tokens)
