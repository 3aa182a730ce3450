"""What the tasks on text share."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.plugins import LLAMA_CPP, TASKS
from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import Inputs, Reader
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.sources import Contents
from slimgate.core.data.text_files import list_text_splits
from slimgate.core.data.tokens import TextReader, Tokenization
from slimgate.core.feeding.effort import USUAL_LENGTH
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.fused_attention import attention_bias
from slimgate.core.models.graphs.module import heads_of
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.hugging_face import in_backbone
from slimgate.core.models.libraries.tokenizers import read_tokenizer
from slimgate.core.models.memory_needs import LARGE, check_size, count_weights
from slimgate.core.models.source import TeacherSource
from slimgate.core.models.weights import load_weights
from slimgate.core.structure.compact import make_compact
from slimgate.core.structure.describe import find_family
from slimgate.core.structure.families.decoders import LIKE_LLAMA
from slimgate.core.structure.layers import Wrapper, weighted_layers
from slimgate.core.tasks.plugin import TaskPlugin, TeacherOptions

LANGUAGE_MODEL_KEYS = ("data.text_column", "data.max_rows", "workload.sequence_length")
TEXT_KEYS = (*LANGUAGE_MODEL_KEYS, "workload.lengths", "model.max_length", "data.only_similar_text")
MOST_TOKENS_UNASKED = 4096  # At this length, the attention of a file with 16 heads takes about 5 GB.
BACKBONES = ("Model", "ForMaskedLM", "ForPreTraining")


class Encoder(Wrapper):
    biased = False  # Whether it computes the fused attention's bias itself, once for all layers.

    def forward(self, input_ids: torch.Tensor, attention_mask: Any = None, token_type_ids: Any = None) -> torch.Tensor:
        if self.is_decoder:
            return self._score_last(input_ids, torch.ones_like(input_ids) if attention_mask is None else attention_mask)
        output = self.encode(input_ids, attention_mask, token_type_ids)
        return self.finish(output, torch.ones_like(input_ids) if attention_mask is None else attention_mask)

    def encode(self, input_ids: torch.Tensor, attention_mask: Any, token_type_ids: Any) -> Any:
        if token_type_ids is not None and getattr(self.model.config, "ignores_token_types", False):
            token_type_ids = 0 * token_type_ids
        seen, types = attention_mask, {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        if self.biased:
            seen = attention_bias(attention_mask)[:, None, None].expand(-1, 1, input_ids.shape[1], -1)
        return self.model(input_ids=input_ids, attention_mask=seen, return_dict=True, **types)

    def finish(self, output: Any, mask: torch.Tensor) -> torch.Tensor:
        return output.logits

    @property
    def is_decoder(self) -> bool:
        return hasattr(self.model, "score")

    def _score_last(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The library finds the last token by the padding's id alone, which many decoders lack."""
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": token_positions(mask)}
        states = self.model.base_model(**given, use_cache=False, return_dict=True).last_hidden_state
        if getattr(self.model.config, "skips_pad_token", False):
            # Where an end token is also the padding, the library scores the token before it.
            mask = mask * (ids != self.model.config.pad_token_id)
        is_last = (mask.cumsum(1) == mask.sum(1, keepdim=True)) * mask
        return self.model.score((states * is_last[..., None].to(states.dtype)).sum(1))


def token_positions(mask: torch.Tensor) -> torch.Tensor:
    """Padding takes no position, so it may stand on either side."""
    return (mask.cumsum(1) - 1) * mask


class OnTexts(TaskPlugin):
    """What the tasks of a text encoder share."""

    auto_class = "AutoModelForSequenceClassification"
    wrapper: type[Wrapper] = Encoder
    heads = 1  # The last layers, whose outputs the model's callers get.
    usual_length, least_length = USUAL_LENGTH, 4
    unlike_share = 0.125
    reads_windows = False  # Whether a long text is read in several windows, and not cut.

    def build(self, source: TeacherSource, size: int | None, seed: int) -> tuple[nn.Module, Architecture, Any]:
        own = Tokenization.model_validate(source.preprocessing)
        if own.limit > own.sequence_length:
            raise InputError(f"model.max_length is {own.limit}, and the model takes {own.sequence_length} tokens.")
        if own.padded and {size, own.max_length} - {None, own.sequence_length}:
            raise InputError(f"This model pads every text to {own.sequence_length} tokens, and takes no other length.")
        length = size or min(self.usual_length, own.limit)
        if own.max_length and length > own.max_length:
            raise InputError(f"workload.sequence_length is {length}, and model.max_length is only {own.max_length}.")
        if length < (least := self.least_length + max(own.prompt_lengths, default=0)):
            raise InputError(f"workload.sequence_length is {length}, and this model needs at least {least} tokens.")
        model, architecture, tokenization = build_text_teacher(source, length, seed, self.heads)
        limit, refused_beyond = own.limit, None
        if not own.max_length and limit > (most := max(MOST_TOKENS_UNASKED, length)):
            # Windows lose no text by being shorter. A cut would, so it is for the user to choose.
            limit, refused_beyond = (most, None) if self.reads_windows else (limit, most)
        lengths = {"max_length": limit if limit > length else None, "refused_beyond": refused_beyond}
        return model, architecture, tokenization.model_copy(update=lengths)

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_text_splits(path, columns, classifying=True)

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return TextReader(split, None, device, spec.preprocessing)

    def traced(self, model: Any, inputs: Inputs, has_heads: bool) -> tuple[nn.Module, Inputs]:
        model.biased = has_heads and not model.is_decoder
        return super().traced(model, inputs, model.biased)

    def axes(self, inputs: Inputs) -> dict[str, dict[int, str]]:
        varying = {name: dict(enumerate(("batch", "length")[: x.ndim])) for name, x in inputs.tensors.items()}
        return varying | {self.output: {0: "batch"}}


class TrainedOnTexts(OnTexts):
    """Its teacher is taken as it is, and labels only judge."""

    def hash_samples(self, root: str, samples: list[Sample], max_damaged: float) -> Contents:
        return {sample: hash_parts([sample.role, *sample.texts]) for sample in samples}

    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        if options.train is True:
            raise InputError(f"train_teacher.enabled is not for {source.architecture.task}: give a trained model.")
        model, architecture, tokenization = self.build(source, options.size, options.seed)
        return Bundle(model.eval(), ModelSpec(architecture=architecture, preprocessing=tokenization, labels=[])), False


def is_decoder_type(model_type: str) -> bool:
    return hugging_face.has_head(model_type, "CAUSAL_LM") and not hugging_face.has_head(model_type, "MASKED_LM")


def as_encoder(listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
    """Lists the model as an encoder, for a task that can give a bare one a head."""
    kind = hugging_face.saved_as(config)
    if is_decoder_type(listing.name) and TASKS[listing.task].auto_class != OnTexts.auto_class:
        raise InputError(f"{repository} is a decoder, a {kind}; for {listing.task} slimgate takes only encoders.")
    return replace(with_tokenizer(listing, repository), headless=kind.endswith((*BACKBONES, "ForCausalLM")))


def with_tokenizer(listing: Listing, repository: str | Path, stays_in_bf16: bool = False) -> Listing:
    """Refuses what cannot be compressed before gigabytes are fetched, by a model with no memory behind its tensors."""
    config = hugging_face.configuration(listing.name, listing.args)
    found, args = read_tokenizer(hugging_face.library(), repository, config), dict(listing.args)
    outline = _outline(listing)
    find_family(outline)
    found["sequence_length"] = min(found["sequence_length"], _count_positions(outline))
    if found.pop("ignores_token_types", False):
        args["ignores_token_types"] = True
    if hasattr(outline.model, "score") and config.pad_token_id is not None:
        args["skips_pad_token"] = True
    listing = replace(listing, args=args, preprocessing=found)
    if stays_in_bf16 and 4 * count_weights(outline) > LARGE and listing.name in LIKE_LLAMA:
        make_compact(outline)
        listing = replace(listing, compact=True)
    check_size(outline, LLAMA_CPP)  # That needs the least. The run's own runtime is checked after loading.
    return listing


def count_positions(listing: Listing) -> int:
    """The most tokens that the model can read, whatever its tokenizer says."""
    return _count_positions(_outline(listing))


def _outline(listing: Listing) -> Any:
    with torch.device("meta"):
        return Architecture(library="transformers", task=listing.task, name=listing.name, args=listing.args).build()


def _count_positions(wrapper: Any) -> int:
    # RoBERTa and its kin count their positions from after the padding's id, so they read fewer than they have.
    for name, table in wrapper.named_modules():
        if name.endswith(".position_embeddings") and isinstance(table, nn.Embedding) and table.padding_idx is not None:
            return table.num_embeddings - table.padding_idx - 1
    return wrapper.model.config.max_position_embeddings


def build_text_teacher(
    source: TeacherSource, length: int | None, seed: int, heads: int
) -> tuple[nn.Module, Architecture, Tokenization]:
    """Builds the teacher with its weights, for the workload's length.

    The last `heads` layers take their size from the checkpoint.
    """
    architecture, longest = source.architecture, Tokenization.model_validate(source.preprocessing)
    length = length or min(USUAL_LENGTH, longest.sequence_length)
    if length > longest.sequence_length:
        raise InputError(f"workload.sequence_length is {length}, and the model takes {longest.sequence_length} tokens.")
    tokenization = longest.model_copy(update={"sequence_length": length})
    model = architecture.blank() if architecture.compact and source.weights else architecture.build(seed)
    own_layers = [name for name in weighted_layers(model) if not in_backbone(model, name)]
    names = own_layers[len(own_layers) - heads :]
    if source.weights is not None:
        load_weights(model, architecture, names, source)
    try:
        with torch.no_grad():
            model(*tokenization.example(1))
    except (IndexError, RuntimeError, ValueError) as error:
        raise InputError(f"{architecture.name} does not run on {length} tokens: {error}") from error
    outputs = {name: len(model.get_parameter(f"{name}.weight")) for name in names}
    outputs = heads_of(model) if architecture.is_graph else outputs
    return model, architecture.model_copy(update={"heads": outputs}), tokenization
