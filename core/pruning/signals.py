"""Activations with their gradients, in a random direction whose covariance is the Hessian of the KD loss.

The square of a change's first-order effect then estimates twice the loss that it causes, and needs no labels.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from slimgate.core.base.progress import track
from slimgate.core.data.batch import Inputs
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import autocast, predict
from slimgate.core.structure.layers import on_inputs, on_outputs


@dataclass(frozen=True)
class Signals:
    batch: Inputs
    inputs: dict[str, torch.Tensor]
    input_gradients: dict[str, torch.Tensor]
    output_gradients: dict[str, torch.Tensor]


def signals(
    model: nn.Module, inputs_of: Iterable[str], outputs_of: Iterable[str], feed: Feed, label: str, samples: int
) -> Iterator[Signals]:
    generator = torch.Generator(feed.device).manual_seed(feed.seed)
    inputs: dict[str, torch.Tensor] = {}
    outputs: dict[str, torch.Tensor] = {}

    def keep_input(name: str, x: torch.Tensor) -> torch.Tensor:
        # A view of its own, so that a stream's gradient here leaves out the shortcut's share.
        inputs[name] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        return inputs[name]

    def keep_output(name: str, y: torch.Tensor) -> torch.Tensor:
        outputs[name] = y if y.requires_grad else y.detach().requires_grad_()
        return outputs[name].clone()  # The next operation may work in place.

    def projection(logits: torch.Tensor, _: slice) -> dict[str, torch.Tensor]:
        return {label: (logits * feed.task.direction(logits, 1.0, generator)).flatten(1).sum(1).mean()}

    for batch in track(feed.whole_inputs(label, samples), label):
        with (
            on_inputs(model, inputs_of, keep_input),
            on_outputs(model, outputs_of, keep_output),
            autocast(feed.mixed_precision, feed.device),
        ):
            logits = predict(model, batch)
            # A batch of a few long passages counts as much as a full one, as it does anyway if each token has a row.
            # The effects are squared later.
            weight = math.sqrt(feed.effort.batch_size / batch.samples) if len(logits.values) == batch.samples else 1
            total = logits.mean(projection)[label] * len(logits.values) * weight
        gradients = torch.autograd.grad(total, [*inputs.values(), *outputs.values()], materialize_grads=True)
        found = Signals(
            batch,
            {name: x.detach() for name, x in inputs.items()},
            dict(zip(inputs, gradients, strict=False)),
            dict(zip(outputs, gradients[len(inputs) :], strict=True)),
        )
        del logits, total, gradients
        inputs.clear()
        outputs.clear()
        yield found
        del found  # Or two batches' worth would be alive at once.
