"""Fit the parts of a rebuilt model's file to real inputs: its rounded weights, its silence and its coarse head."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache, cached

from slimgate.core.base.hashing import hash_tensors
from slimgate.core.config.recipe import QuantizeConfig
from slimgate.core.data.batch import Inputs
from slimgate.core.data.recordings import open_recording
from slimgate.core.data.sequences import SequenceRules
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import predict
from slimgate.core.measure.innovations import Moments
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.blockwise import LayerInputs
from slimgate.core.precision.silence import summarise_silence
from slimgate.core.runtimes.grids import Format, Grid, nearest
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.rebuilt.parts import (
    CoarseHead,
    Parts,
    Silence,
    coarse_rank,
    formats_of_rebuilt,
)
from slimgate.core.structure.layers import as_rows, on_inputs, weighted_layers

_ROWS_OF_A_BATCH = 256  # That are kept of each layer's input.
_SILENCE_RECORDINGS = 8
# This is a share of the mean variance. A few hundred tokens show only some of the directions that other texts will
# need.
_HEAD_DAMPING = 0.1


def fit_parts(bundle: Bundle, plan: PrecisionPlan, feed: Feed, config: QuantizeConfig) -> Parts:
    fitter = _fitter(bundle, feed, config)
    return Parts(
        {name: fitter.grid(name, form) for name, form in formats_of_rebuilt(bundle.model, plan).items()},
        fitter.silences if plan.shortcuts.window else {},
        fitter.coarse_head(plan.levels) if plan.shortcuts.shortlist else None,
    )


# The survey rounds one model in many ways, and in one process they share all that they have in common.
@cached(LRUCache(1), key=lambda x, feed, config: (hash_tensors(x.model.state_dict()), feed.data.digest, config))
def _fitter(bundle: Bundle, feed: Feed, config: QuantizeConfig) -> "_Fitter":
    return _Fitter(bundle, feed, config)


class _Fitter:
    def __init__(self, bundle: Bundle, feed: Feed, config: QuantizeConfig) -> None:
        self._bundle, self._feed, self._layers = bundle, feed, weighted_layers(bundle.model)
        self._samples = feed.effort.count(config.samples, usual=128, least=64)
        self._grids: dict[tuple[str, Format], Grid] = {}

    @torch.no_grad()
    def grid(self, name: str, form: Format) -> Grid:
        if (name, form) not in self._grids:
            weight = self._layers[name].weight
            if form.bits == 8 and not form.row_levels:  # In such blocks the nearest values are as good as any.
                self._grids[name, form] = nearest(weight, form)
            else:
                self._grids[name, form] = LayerInputs.of(None, self._inputs[name], form).round(weight, form)
        return self._grids[name, form]

    @cached_property
    def silences(self) -> dict[str, Silence]:
        rules, split = self._bundle.spec.preprocessing, self._feed.data.train
        assert isinstance(rules, SequenceRules)
        chosen = np.random.default_rng(self._feed.seed).choice(len(split.samples), _SILENCE_RECORDINGS)
        recordings = [open_recording(split.root, split.samples[index].name, rules) for index in chosen]
        return summarise_silence(self._bundle.working_copy(self._feed.device), recordings, rules)

    @torch.no_grad()
    def coarse_head(self, levels: int) -> CoarseHead:
        """The directions of the decoder's states that move the logits most, by a singular value decomposition."""
        model: Any = self._bundle.model
        moments, weight = Moments(), model.head.weight
        moments.add(self._inputs["head"])
        covariance = moments.covariance()
        covariance.diagonal().add_(_HEAD_DAMPING * covariance.diag().mean())
        root = torch.linalg.cholesky(covariance)
        directions = torch.linalg.eigh(root.T @ (weight.T @ weight).double() @ root).eigenvectors
        directions = directions[:, -coarse_rank(model) :]

        reduce = torch.linalg.solve_triangular(root, directions.T, upper=False, left=False).float()
        expand = weight @ (root @ directions).float()
        # Each half takes the root of a component's size, so that int8 can hold both.
        size = expand.norm(dim=0).clamp_min(1e-12).sqrt()
        reduce, grid = reduce * size[:, None], nearest(expand / size, Format(8, levels))
        bias = weight @ moments.mean() - grid.weight() @ (reduce @ moments.mean())
        return CoarseHead(reduce, grid, bias if model.head.bias is None else bias + model.head.bias)

    @cached_property
    @torch.no_grad()
    def _inputs(self) -> dict[str, torch.Tensor]:
        """Some rows of each layer's input. Layers that read one tensor get the same ones."""
        model, found = self._bundle.working_copy(self._feed.device), defaultdict(list)

        def keep(inputs: Inputs, name: str, x: torch.Tensor) -> None:
            rows = as_rows(inputs.real(x)).flatten(0, 1)
            found[name].append(rows[:: -(-len(rows) // _ROWS_OF_A_BATCH)].cpu().clone())

        for inputs in self._feed.inputs("calibration", self._samples):
            with on_inputs(model, self._layers, lambda name, x, inputs=inputs: keep(inputs, name, x)):  # type: ignore[misc]
                logits = predict(model, inputs)
            if logits.head:
                found["head"].append(logits.values.cpu())
        return {name: torch.cat(rows) for name, rows in found.items()}
