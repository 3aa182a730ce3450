"""Refit each layer of a pruned model by ridge regression, from its own inputs to the teacher's outputs."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from timm.layers import Conv2dSame, pad_same
from torch import nn
from torch.nn import functional

from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log, track
from slimgate.core.config.loops import RefitConfig
from slimgate.core.data.batch import Inputs
from slimgate.core.data.dataset import TrainingData
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import autocast, folded_copy, predict
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.innovations import is_wide
from slimgate.core.models.blocks import Block, Walk
from slimgate.core.models.bundle import Bundle
from slimgate.core.structure.compact import shared_copy
from slimgate.core.structure.layers import (
    Convolution,
    Weighted,
    as_rows,
    is_language_model,
    on_inputs,
    on_outputs,
    replace_module,
    weighted_layers,
)
from slimgate.core.structure.sites import Branch, without
from slimgate.core.structure.tokens import unmerged

_ACTIVATION_BYTES = 320 * 2**20
_MEMORY = 0.7  # Earlier rounds count for less, because the layers before have changed since.
_LEAST_GAIN = 0.1
_OUTLIER = 8  # Times the median size of a row.
_ROWS = 8192
_CPU = torch.device("cpu")
_Passes = list[tuple[slice, Callable[[], object]]]  # Each with the samples that it runs.


def refit_layers(
    teacher: Bundle, student: Bundle, feed: Feed, config: RefitConfig, base: Bundle | None = None
) -> Bundle:
    """Each round is one pass in which a layer is refitted just before it runs, so later ones see the result.

    `base` is what the student was cut from, if that has factored layers.
    """
    if not (config.rounds and has_narrower_layers(student)):
        return student
    samples = feed.effort.count(config.samples, usual=256, least=64)

    def fitting(inputs: Inputs) -> int:
        return max(1, feed.effort.space * _ACTIVATION_BYTES // _largest_activation(teacher, inputs))

    if is_language_model(teacher.model):
        # One pass sees all rounds' samples, since it need not keep them for all layers.
        inputs = feed.batch("refit", 0, config.rounds * samples).inputs
        aligned = _aligned(shared_copy(teacher.model), base or student, _CPU)
        return _refit_blockwise(aligned, student, feed, config, inputs[: fitting(inputs)])
    viewed = teacher.formed((base or student).spec.form.view).working_copy(feed.device).eval()
    aligned, model = _aligned(viewed, base or student, feed.device), student.working_copy(feed.device).eval()
    fitter = _Fitter(aligned, model, student, feed, config.ridge)
    # Images are all of one size, so those that will not fit need no decoding.
    most = fitting(example) if (example := teacher.example(1)).mask is None else None
    for number in track(range(config.rounds), "refitting"):
        inputs = feed.batch("refit", number, samples, most).inputs
        with unmerged(fitter.model):
            if share := feed.unlike_share:
                unlike = feed.unlike_inputs("refit", number, math.ceil(samples * share / (1 - share)))
                fitter.run_round(unlike[: fitting(unlike)])
            fitter.run_round(inputs[: most or fitting(inputs)])
    return student.with_model(fitter.model)


@torch.no_grad()
def _refit_blockwise(teacher: nn.Module, student: Bundle, feed: Feed, config: RefitConfig, inputs: Inputs) -> Bundle:
    model, wanted, given = shared_copy(student.model), Walk(teacher, inputs), Walk(student.model, inputs)
    streams, generator = [wanted.start, given.start], torch.Generator(feed.device).manual_seed(feed.seed)

    def advance(role: int, block: Block) -> None:
        streams[role] = block(streams[role])

    for guide, block in zip(wanted, track(given, "refitting"), strict=True):
        fitter = _Fitter(guide.in_place(), block.in_place(), student, feed, config.ridge)
        sampler = RowSampler(inputs, generator, config.rounds * _ROWS)
        fitter.fit(sampler, [(slice(None), partial(advance, 0, guide))], partial(advance, 1, block))
        for stored, fitted in zip(model.get_submodule(block.name).parameters(), block.module.parameters(), strict=True):
            stored.data = fitted.data.to(stored)
    return Bundle(model, student.spec)


def has_narrower_layers(student: Bundle) -> bool:
    """Factors are already the best fit for what the output feels, and a regression only makes them worse."""
    return any(len(x.kept(student.spec.plan)) < x.size for x in student.structure.sites if x.kind != "rank")


def _aligned(model: nn.Module, base: Bundle, device: torch.device) -> nn.Module:
    """Gives a copy of the teacher the student's names for the layers."""
    for name in base.spec.form.ranks:
        first = copy.deepcopy(base.model.get_submodule(f"{name}.0")).to(device)
        replace_module(model, name, _Unfactored(first, model.get_submodule(name)))
    return model


class _Unfactored(nn.Sequential):
    """The whole layer stands in for the second half. The first runs only to be watched."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self[0](x)
        return self[1](x)


@dataclass
class _Regression:
    """The normal equations of one layer."""

    prior: torch.Tensor
    gram: torch.Tensor | None = None
    moment: torch.Tensor | None = None
    # A wide layer keeps this in place of those: its inputs, beside what it should add.
    rows: torch.Tensor | None = None

    def solve(self, inputs: torch.Tensor, targets: torch.Tensor, ridge: float) -> torch.Tensor:
        """The weights, pulled towards the prior in the directions that the inputs say little about."""
        gram, moment = inputs.T @ inputs, inputs.T @ (targets - inputs @ self.prior.T)
        self.gram = gram if self.gram is None else gram.add_(self.gram, alpha=_MEMORY)
        self.moment = moment if self.moment is None else moment.add_(self.moment, alpha=_MEMORY)
        system = self.gram.double()
        system.diagonal().add_(_penalty(self.gram.diag(), ridge))
        return self.prior + torch.cholesky_solve(self.moment.double(), torch.linalg.cholesky(system)).T.float()

    def solve_by_rows(self, inputs: torch.Tensor, targets: torch.Tensor, ridge: float) -> torch.Tensor:
        """The same weights, from one equation for each row, where those are fewer than the inputs."""
        rows = torch.cat([inputs, targets - inputs @ self.prior.T], 1)
        self.rows = rows if self.rows is None else torch.cat([_MEMORY**0.5 * self.rows, rows])
        inputs, shortfall = self.rows.double().split([inputs.shape[1], targets.shape[1]], 1)
        scaled = inputs / _penalty(inputs.square().sum(0), ridge)
        system = scaled @ inputs.T
        system.diagonal().add_(1)
        return self.prior + torch.linalg.solve(system, shortfall).T.float() @ scaled.float()


def _penalty(power: torch.Tensor, ridge: float) -> torch.Tensor:
    return ridge * (power + power.mean()) / 2 + 1e-12


class _Fitter:
    def __init__(self, teacher: nn.Module, model: nn.Module, student: Bundle, feed: Feed, ridge: float) -> None:
        """The two modules may be parts of the models, under their whole names."""
        self.model, self._teacher = model, teacher
        self._ridge, self._teacher_batch = ridge, 2 * feed.effort.batch_size
        self._mixed_precision = feed.mixed_precision
        self._generator = torch.Generator(feed.device).manual_seed(feed.seed)
        structure = student.structure
        consumers = structure.by_layer("consumers")
        if decoder := structure.query_decoder:  # A cut picks other queries, whose rows no longer match the teacher's.
            consumers = {name: spans for name, spans in consumers.items() if not decoder.has_picked_rows(name)}
        self._layers = {name: layer for name, layer in weighted_layers(self.model).items() if name in consumers}
        self._regressions = {name: _Regression(_matrix(layer)) for name, layer in self._layers.items()}
        branches = [site.branch for site in structure.sites if site.branch]
        self._branches = {branch.last: branch for branch in branches if branch.last in self._layers}
        self._entries = {name: branch.entry for name, branch in self._branches.items() if branch.entry}
        self._removed_outputs = structure.removed(student.spec.plan, "producers")

    def run_round(self, inputs: Inputs) -> None:
        def guide(part: slice) -> None:
            with autocast(self._mixed_precision, inputs.device):
                predict(self._teacher, inputs[part])

        parts = [slice(start, start + self._teacher_batch) for start in range(0, inputs.samples, self._teacher_batch)]
        passes: _Passes = [(part, partial(guide, part)) for part in parts]
        self.fit(RowSampler(inputs, self._generator), passes, partial(predict, self.model, inputs))

    @torch.no_grad()
    def fit(self, sampler: "RowSampler", teacher_passes: _Passes, student_pass: Callable[[], object]) -> None:
        targets, wanted_streams = self._watch_teacher(teacher_passes, sampler)
        streams: dict[str, torch.Tensor] = {}

        def fit(name: str, x: torch.Tensor) -> None:
            layer, removed = self._layers[name], self._removed_outputs.get(name)
            target = without(targets.pop(name), 1, removed)
            sizes = target.float().norm(dim=1)
            if entry := self._entries.get(name):
                sizes += wanted_streams[entry].norm(dim=1)
                # The branch can also make up for what went wrong in the stream before it.
                shortfall = without(wanted_streams.pop(entry), 1, removed) - streams.pop(entry)
                target = target + shortfall * self._inverse_gain(self._branches[name], layer)
            # A language model's first token is huge, and would decide the fit alone. The next norm shrinks its errors.
            trust = ((_OUTLIER * sizes.median() + 1e-12) / sizes).clamp_max(1)[:, None]
            rows = sampler.input_rows(layer, x)
            solve = self._regressions[name].solve_by_rows if is_wide(x) else self._regressions[name].solve
            weights = solve(trust * rows, trust * target, self._ridge)
            layer.weight.copy_(weights[:, : layer.weight[0].numel()].reshape(layer.weight.shape))
            if layer.bias is not None:
                layer.bias.copy_(weights[:, -1])

        def keep_stream(name: str, x: torch.Tensor) -> None:
            streams[name] = sampler.rows(x)

        with on_inputs(self.model, self._entries.values(), keep_stream), on_inputs(self.model, self._layers, fit):
            student_pass()

    def _watch_teacher(
        self, passes: _Passes, sampler: "RowSampler"
    ) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """Sampled rows of each layer's output, and of the stream where each branch starts."""
        outputs: dict[str, list[torch.Tensor]] = {name: [] for name in self._layers}
        streams: dict[str, list[torch.Tensor]] = {entry: [] for entry in self._entries.values()}
        part = slice(0)
        with (
            on_outputs(self._teacher, outputs, lambda name, y: outputs[name].append(sampler.rows(y, part))),
            on_inputs(self._teacher, streams, lambda name, x: streams[name].append(sampler.rows(x, part))),
        ):
            for part, run in passes:  # noqa: B007  The hooks read it.
                run()
        return (
            {name: torch.cat(outputs.pop(name)) for name in list(outputs)},
            {name: torch.cat(streams.pop(name)) for name in list(streams)},
        )

    def _inverse_gain(self, branch: Branch, layer: Weighted) -> torch.Tensor | float:
        """Undoes the per-channel scale after the branch's last layer, except where that is nearly zero."""
        if branch.exit == branch.last and not branch.scale:
            return 1.0
        ones = layer.weight.new_ones(1, len(layer.weight), *[1] * (layer.weight.ndim - 2))
        affine = nn.Identity() if branch.exit == branch.last else self.model.get_submodule(branch.exit)
        gain = (affine(ones) - affine(0 * ones)).flatten()
        if branch.scale:
            gain = gain * self.model.get_parameter(branch.scale).flatten()
        return gain / (gain.square() + _LEAST_GAIN**2 * gain.square().mean() + 1e-12)


def _matrix(layer: Weighted) -> torch.Tensor:
    columns = [layer.weight.flatten(1)] + ([] if layer.bias is None else [layer.bias[:, None]])
    return torch.cat(columns, 1).detach()


@torch.no_grad()
def _largest_activation(bundle: Bundle, inputs: Inputs) -> int:
    """The bytes for one sample, with its padding."""
    sizes: list[int] = []
    with on_outputs(bundle.model, weighted_layers(bundle.model), lambda _, y: sizes.append(y.nbytes)):
        predict(bundle.model, inputs.changed(lambda x: x[:1].cpu()))
    return max(sizes)


def refit_if_better(
    teacher: Bundle, cut: Bundle, data: TrainingData, config: RefitConfig, journal: Journal, base: Bundle | None = None
) -> tuple[Bundle, Journal]:
    feed = Feed(data, teacher)
    judge, candidates = Judge(teacher, feed), {"cut": cut}
    if config.rounds and has_narrower_layers(cut):
        repeated = config.model_copy(update={"rounds": config.rounds * feed.task.refit_repeats})
        candidates["refit"] = refit_layers(teacher, cut, feed, repeated, base)
    scores = {
        name: judge.distance(
            folded_copy(candidate, feed.device) if is_language_model(cut.model) else candidate.working_copy(feed.device)
        )
        for name, candidate in candidates.items()
    }
    for name, (_, score) in scores.items():
        log.info("After the %s, agreement with the teacher on held-out data is %.1f%%.", name, 100 * score.agreement)
        journal.summary.update({f"{name}_{figure}": value for figure, value in score.holdout_figures().items()})
    best = min(scores, key=lambda name: scores[name][0])
    journal.summary.update(scores[best][1].holdout_figures())
    return candidates[best], journal


class RowSampler:
    def __init__(self, inputs: Inputs, generator: torch.Generator, tokens: int = _ROWS) -> None:
        self._samples, self._generator = inputs.samples, generator
        # For images, the chosen positions of each, by the number of positions in a layer.
        self._positions: dict[int, torch.Tensor] = {}
        # For each stream of tokens, the chosen ones, by its length.
        self._inputs, self._tokens = inputs, {}
        for mask in inputs.masks:
            draws = torch.rand(mask.shape, generator=generator, device=mask.device)
            self._tokens[mask.shape[1]] = mask & (draws < tokens / mask.sum())

    def rows(self, activation: torch.Tensor, part: slice = slice(None)) -> torch.Tensor:
        """Samples the activation as (row, channel). `part` says which samples of the batch the activation holds."""
        if self._tokens and activation.ndim == 2:  # This activation comes after the pooling.
            return activation
        if (mask := self._inputs.mask_of(activation)) is not None:
            return activation[self._tokens[mask.shape[1]][part, : activation.shape[1]]]
        rows = as_rows(activation)
        rows = rows.reshape(len(range(self._samples)[part]), -1, rows.shape[2])  # Joins the windows of each image.
        chosen = self._chosen(rows.shape[1])[part]
        return rows[torch.arange(len(rows), device=rows.device)[:, None], chosen].flatten(0, 1)

    def input_rows(self, layer: Weighted, x: torch.Tensor) -> torch.Tensor:
        """What the layer multiplies with its weights at those positions, and a 1 for its bias."""
        if isinstance(layer, nn.Linear):
            rows = self.rows(x)
        else:
            windows = _windows(layer, x)
            sides = windows.shape[2 : 2 + len(layer.kernel_size)]
            places = torch.unravel_index(self._chosen(sides.numel()), sides)
            image = torch.arange(self._samples, device=x.device)[:, None]
            index: Any = (image, slice(None), *places)
            rows = windows[index].flatten(0, 1).flatten(1)
        return rows if layer.bias is None else functional.pad(rows, (0, 1), value=1.0)

    def _chosen(self, positions: int) -> torch.Tensor:
        if positions not in self._positions:
            draws = torch.rand(self._samples, positions, generator=self._generator, device=self._generator.device)
            self._positions[positions] = draws.argsort()[:, : max(1, _ROWS // self._samples)]
        return self._positions[positions]


def _windows(layer: Convolution, x: torch.Tensor) -> torch.Tensor:
    """A view of the input as (image, channel, row, column, kernel row, kernel column), and alike for a volume."""
    windows, padding = x, layer._reversed_padding_repeated_twice
    if isinstance(layer, Conv2dSame):
        windows = pad_same(x, list(layer.kernel_size), list(layer.stride), list(layer.dilation))
    elif any(padding):
        windows = functional.pad(x, padding, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    for axis, (size, stride, gap) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        windows = windows.unfold(2 + axis, (size - 1) * gap + 1, stride)[..., ::gap]
    return windows
