"""What the tasks on text share."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.data.batch import Inputs
from slimgate.core.data.tokens import Tokenization
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.attention import attention_bias
from slimgate.core.models.effort import USUAL_LENGTH, check_size
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.hugging_face import in_backbone
from slimgate.core.models.libraries.processors import read_tokenizer
from slimgate.core.models.source import TeacherSource
from slimgate.core.models.weights import load_weights
from slimgate.core.structure.describe import find_family
from slimgate.core.structure.layers import Wrapper, weighted_layers

TEXT_KEYS = ("data.text_column", "workload.sequence_length")


class Encoder(Wrapper):
    biased = False  # Whether it computes the fused attention's bias itself, once for all layers.

    def forward(self, input_ids: torch.Tensor, attention_mask: Any = None, token_type_ids: Any = None) -> torch.Tensor:
        seen, types = attention_mask, {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        if self.biased:
            seen = attention_bias(attention_mask)[:, None, None].expand(-1, 1, input_ids.shape[1], -1)
        output = self.model(input_ids=input_ids, attention_mask=seen, return_dict=True, **types)
        return self.finish(output, torch.ones_like(input_ids) if attention_mask is None else attention_mask)

    def finish(self, output: Any, mask: torch.Tensor) -> torch.Tensor:
        return output.logits


def with_bias(copy: Encoder) -> Encoder:
    copy.biased = True
    return copy


def text_axes(inputs: Inputs, output: str) -> dict[str, dict[int, str]]:
    return {name: {0: "batch", 1: "length"} for name in inputs.tensors} | {output: {0: "batch"}}


def with_tokenizer(listing: Listing, repository: str | Path) -> Listing:
    """Refuses what cannot be compressed before gigabytes are fetched, by a model with no memory behind its tensors."""
    config = hugging_face.configuration(listing.name, listing.args)
    listing = replace(listing, preprocessing=read_tokenizer(hugging_face.library(), repository, config))
    with torch.device("meta"):
        outline = Architecture(library="transformers", task=listing.task, name=listing.name, args=listing.args).build()
    find_family(outline, (listing.preprocessing["sequence_length"],))
    check_size(outline)
    return listing


def build_text_teacher(
    source: TeacherSource, length: int | None, seed: int, heads: int
) -> tuple[nn.Module, Architecture, Tokenization]:
    """With its weights, for the workload's length. The last `heads` layers take their size from the checkpoint."""
    architecture, longest = source.architecture, Tokenization.model_validate(source.preprocessing)
    length = length or min(USUAL_LENGTH, longest.sequence_length)
    if length > longest.sequence_length:
        raise InputError(f"workload.sequence_length is {length}, and the model takes {longest.sequence_length} tokens.")
    tokenization, model = longest.model_copy(update={"sequence_length": length}), architecture.build(seed)
    own_layers = [name for name in weighted_layers(model) if not in_backbone(model, name)]
    names = own_layers[len(own_layers) - heads :]
    if source.weights is not None:
        load_weights(model, architecture, names, Path(source.weights), source.headless)
    try:
        with torch.no_grad():
            model(*tokenization.example(1))
    except (IndexError, RuntimeError, ValueError) as error:
        raise InputError(f"{architecture.name} does not run on {length} tokens: {error}") from error
    outputs = {name: len(model.get_parameter(f"{name}.weight")) for name in names}
    return model, architecture.model_copy(update={"heads": outputs}), tokenization
