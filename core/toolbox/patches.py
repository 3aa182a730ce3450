"""Which patches of an image are hidden, and what the student has to say about them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.base.errors import InputError
from slimgate.core.config.options import CODEBOOK_PATCHES, MaskedConfig
from slimgate.core.data.batch import IMAGES, Batch
from slimgate.core.data.dataset import Split
from slimgate.core.data.images import Preprocessing
from slimgate.core.distributed import ranks
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.libraries import own_module
from slimgate.core.structure.hooks import on_outputs
from slimgate.core.structure.layers import weighted_layers
from slimgate.core.toolbox.tensor_files import read_tensors

# Takes a batch and the teacher's latents, if it needs those. Gives a target for each (sample, patch).
Targets = Callable[[Batch, torch.Tensor | None], torch.Tensor]

_EPSILON = 1e-6


@dataclass(frozen=True)
class Patching:
    embedding: str  # The convolution that turns patches into tokens.
    last_block: str
    side: int  # Of a patch, in pixels.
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
