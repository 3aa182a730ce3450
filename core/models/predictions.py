"""A model's logits, in bounded memory. Those of a language model take gigabytes for one batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from slimgate.core.data.batch import Inputs
from slimgate.core.structure.wrapper import wide_head

_LOGITS_AT_ONCE = 6 * 2**20

# Takes the logits of some rows, and which rows they are. Gives means over those rows.
Terms = Callable[[torch.Tensor, slice], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Logits:
    """One row for each prediction: its logits, or the state from which `head` computes them."""

    rows: torch.Tensor
    head: nn.Linear | None = None

    def compute(self, part: slice = slice(None)) -> torch.Tensor:
        return self.rows[part] if self.head is None else self.head(self.rows[part]).float()

    def mean(self, terms: Terms) -> dict[str, torch.Tensor]:
        """Each term's mean over all rows. Only the sum of the terms has the right gradient."""
        if self.head is None:
            return terms(self.rows, slice(None))
        # The gradient is taken chunk by chunk, at once, so that no chunk's logits wait for the backward pass.
        rows, weights = self.rows.detach().requires_grad_(), [x for x in self.head.parameters() if x.requires_grad]
        gradients = [torch.zeros_like(leaf) for leaf in (rows, *weights)]
        sums: dict[str, torch.Tensor] = defaultdict(lambda: rows.new_zeros(()))
        for part in chunks(len(rows), self.head.out_features):
            logits = self.head(rows[part]).float()
            values = {name: mean * len(logits) for name, mean in terms(logits, part).items()}
            for total, more in zip(
                gradients, torch.autograd.grad(list(values.values()), [rows, *weights]), strict=True
            ):
                total += more
            for name, value in values.items():
                sums[name] += value.detach()
        link = torch.stack([(x * slope).sum() for x, slope in zip((self.rows, *weights), gradients, strict=True)]).sum()
        sums[next(iter(sums))] += link - link.detach()
        return {name: total / len(rows) for name, total in sums.items()}


def predict(model: Any, inputs: Inputs) -> Logits:
    if head := wide_head(model):
        return Logits(inputs.predicting(model.states(*inputs)).float(), head)
    output = model(*inputs)
    # In training mode, some models add the logits of auxiliary heads.
    return Logits(inputs.predicting(output[0] if isinstance(output, tuple) else output).float())


def chunks(rows: int, width: int) -> Iterator[slice]:
    size = max(1, _LOGITS_AT_ONCE // width)
    return (slice(start, start + size) for start in range(0, rows, size))


def freeze_vocabulary(model: nn.Module) -> nn.Module:
    """A short run sees few of the tokens, and their tables would be much of the optimizer's work."""
    tables: list[nn.Module] = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    for layer in filter(None, [*tables, wide_head(model)]):
        layer.requires_grad_(False)
    return model
