"""Build a text classifier or a language model with its weights, for the sequence length of the workload."""

from pathlib import Path

import torch
from torch import nn

from slimgate.core.data.tokens import Tokenization
from slimgate.core.models.effort import USUAL_LENGTH
from slimgate.core.base.errors import InputError
from slimgate.core.structure.layers import weighted_layers
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.libraries.hugging_face import in_backbone
from slimgate.core.models.source import TeacherSource
from slimgate.core.models.weights import load_weights


def build_text_teacher(
    source: TeacherSource, length: int | None, seed: int
) -> tuple[nn.Module, Architecture, Tokenization]:
    architecture, longest = source.architecture, Tokenization.model_validate(source.preprocessing)
    length = length or min(USUAL_LENGTH, longest.sequence_length)
    if length > longest.sequence_length:
        raise InputError(f"workload.sequence_length is {length}, and the model takes {longest.sequence_length} tokens.")
    tokenization, model = longest.model_copy(update={"sequence_length": length}), architecture.build(seed)
    own_layers = [name for name in weighted_layers(model) if not in_backbone(model, name)]
    heads = own_layers[-1:] if architecture.task == "text-classification" else []
    if source.weights is not None:
        load_weights(model, architecture, heads, Path(source.weights), source.headless)
    try:
        with torch.no_grad():
            model(*tokenization.example(1))
    except (IndexError, RuntimeError, ValueError) as error:
        raise InputError(f"{architecture.name} does not run on {length} tokens: {error}") from error
    outputs = {name: len(model.get_parameter(f"{name}.weight")) for name in heads}
    return model, architecture.model_copy(update={"heads": outputs}), tokenization
