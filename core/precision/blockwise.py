"""Round a language model block by block. Each matrix is first refitted to make up for the rounding before it."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from slimgate.core.base.progress import track
from slimgate.core.data.batch import Inputs
from slimgate.core.models.blocks import Block, Walk
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.coordinate_descent import descend
from slimgate.core.precision.rounding import GPTQ, round_by_token
from slimgate.core.runtimes.grids import Format, Grid, in_parts
from slimgate.core.runtimes.quantize import PrecisionPlan, formats_of, vocabulary_grids
from slimgate.core.structure.layers import on_inputs, wide_head

_OUTLIER = 8  # Times the median size of a token.
_DAMPING, _RIDGE = 0.01, 0.05
_TIED_DAMPING = 0.1  # Errors that the head's inputs cancel still show in the embedding.


@torch.no_grad()
def round_blockwise(bundle: Bundle, plan: PrecisionPlan, inputs: Inputs) -> dict[str, Grid]:
    formats, walk = formats_of(bundle, plan), Walk(bundle.model, inputs)
    entries = {str(x.branch.last): x.branch.entry for x in bundle.structure.sites if x.branch and x.branch.entry}
    grids: dict[str, Grid] = {}
    exact = rough = walk.start
    for block in track(walk, "rounding"):
        rounder = _BlockRounder(block, formats, entries, inputs)
        exact, rough = rounder.run(exact, rough)
        grids |= rounder.grids
    head = wide_head(bundle.model)
    if head and (name := next((x for x in formats if bundle.model.get_submodule(x) is head), None)):
        is_tied = head.weight is bundle.model.embedding.weight and formats[name].bits == 8  # type: ignore[union-attr]
        wanted, given = (inputs.real(walk.finish(stream)) for stream in (exact, rough))
        read = LayerInputs.of(
            given if is_tied else wanted, given, formats[name], _TIED_DAMPING if is_tied else _DAMPING
        )
        grids[name] = read.round(head.weight, formats[name])
    return grids | vocabulary_grids(bundle, plan, grids)


@dataclass(frozen=True)
class LayerInputs:
    """What is known of a tensor that layers read, as (token, channel) and after the smoothing."""

    rows: torch.Tensor
    trust: torch.Tensor
    smoothing: torch.Tensor | None
    importance: torch.Tensor
    hessian: torch.Tensor
    gptq: GPTQ
    # For a refit: the Cholesky factor of its equations, and what takes weights to what they should add, so that they
    # give what they gave on exact inputs.
    solver: torch.Tensor | None
    drift: torch.Tensor | None

    @classmethod
    def of(
        cls, wanted: torch.Tensor | None, given: torch.Tensor, form: Format, damping: float = _DAMPING
    ) -> "LayerInputs":
        """`wanted` are the exact inputs. Without them, the weights are only rounded, and not refitted."""
        trust, smoothing, solver, drift = _trust(given), None, None, None
        if form.row_levels:  # A few channels are huge in every token. Half of that goes into the weights.
            power = (trust * given).square().mean(0)
            smoothing = (power / power.mean() + 1e-3) ** 0.25
            given = round_by_token(given / smoothing)
        rows = trust * given
        gram = (rows.T @ rows).double()
        power = gram.diag()
        if wanted is not None:
            wanted = wanted if smoothing is None else wanted / smoothing
            solver = torch.linalg.cholesky(gram + (_RIDGE * (power + power.mean()) / 2 + 1e-12).diag())
            drift = torch.cholesky_solve((rows.T @ (trust * (wanted - given))).double(), solver).T.float()
        gram.diagonal().add_(damping * power.mean() + 1e-12)
        return cls(rows, trust, smoothing, power.float(), gram.float(), GPTQ(gram), solver, drift)

    def round(self, weight: torch.Tensor, form: Format, shortfall: torch.Tensor | None = None) -> Grid:
        """`shortfall` is what the layer should add to its outputs besides."""
        if shortfall is not None:
            assert self.solver is not None
            moment = self.rows.T @ (self.trust * shortfall)
            shortfall = torch.cholesky_solve(moment.double(), self.solver).T.float()
        parts, start = [], 0
        for part in in_parts(weight):
            kept = (part != 0).to(self.rows.device)  # The zeros of a sparse model must stay.
            part = part.to(self.rows) * (1 if self.smoothing is None else self.smoothing)
            if self.drift is not None:
                part = part + part @ self.drift + (0 if shortfall is None else shortfall[start : start + len(part)])
            parts.append(replace(self._with_gptq(part, kept, form), smoothing=self.smoothing))
            start += len(part)
        return Grid.joined(parts)

    def _with_gptq(self, weight: torch.Tensor, kept: torch.Tensor, form: Format) -> Grid:
        grid = form.nearest(weight, self.importance)
        steps, zeros = grid.by_input(grid.steps), grid.by_input(grid.zeros)
        least, most = form.level_bounds(zeros, kept.T)
        rounded = self.gptq(weight.T, lambda x, n: form.snap(x / steps[n]).clamp_(least[n], most[n]).mul_(steps[n]))
        grid = replace(grid, codes=(rounded / steps + zeros).round().T.to(torch.uint8).contiguous())
        # In 8 bits there is too little error left to pay for the time.
        return grid if form.bits == 8 else descend(grid, weight, kept, self.hessian, form)


def _trust(rows: torch.Tensor) -> torch.Tensor:
    """The first token is huge, and would decide alone."""
    sizes = rows.norm(dim=1, keepdim=True)
    return ((_OUTLIER * sizes.median() + 1e-12) / sizes).clamp_max(1)


class _BlockRounder:
    def __init__(self, block: Block, formats: dict[str, Format], entries: dict[str, str], inputs: Inputs) -> None:
        self._block, self._inputs, prefix = block, inputs, f"{block.name}."
        self._formats = {x.removeprefix(prefix): form for x, form in formats.items() if x.startswith(prefix)}
        # The norm at which the branch starts that a layer ends.
        self._entries = {x: entries[prefix + x].removeprefix(prefix) for x in self._formats if prefix + x in entries}
        self._wanted: dict[str, torch.Tensor] = {}
        self._streams: dict[str, torch.Tensor] = {}
        self._last: tuple[torch.Tensor, LayerInputs] | None = None
        self.grids: dict[str, Grid] = {}

    def run(self, exact: torch.Tensor, rough: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes and gives the stream of the model as it was, and that of the rounded one."""
        module, norms = self._block.module, self._entries.values()
        with on_inputs(module, [*self._formats, *norms], self._wanted.__setitem__):
            exact = self._block(exact)
        with on_inputs(module, norms, self._streams.__setitem__), on_inputs(module, self._formats, self._round):
            return exact, self._block(rough)

    def _round(self, name: str, x: torch.Tensor) -> torch.Tensor:
        real, form, layer = self._inputs.real, self._formats[name], self._block.module.get_submodule(name)
        assert isinstance(layer, nn.Linear)
        wanted, shortfall = self._wanted.pop(name), None
        if self._last is None or self._last[0] is not x:
            self._last = x, LayerInputs.of(real(wanted), real(x), form)
        if entry := self._entries.get(name):
            stream = real(self._wanted[entry])
            shortfall = _trust(stream) * (stream - real(self._streams[entry]))
        read = self._last[1]
        grid = self.grids[f"{self._block.name}.{name}"] = read.round(layer.weight, form, shortfall)
        layer.weight.copy_(grid.weight())
        return x if read.smoothing is None else round_by_token(x / read.smoothing) * read.smoothing
