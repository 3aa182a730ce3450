"""What the tasks on text share."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.data.tokens import Tokenization
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.effort import USUAL_LENGTH, check_size
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.hugging_face import in_backbone
from slimgate.core.models.libraries.processors import read_tokenizer
from slimgate.core.models.source import TeacherSource
from slimgate.core.models.weights import load_weights
from slimgate.core.structure.describe import find_family
from slimgate.core.structure.layers import weighted_layers

TEXT_KEYS = ("data.text_column", "workload.sequence_length")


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
