"""One class for each text, or for each pair of texts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.mirror import fresh_path
from slimgate.core.config.recipe import Augmentation, DataConfig
from slimgate.core.data.batch import Inputs, Reader
from slimgate.core.data.columns import Columns, header
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.ranked_files import first_table, has_classes, query_columns
from slimgate.core.data.text_files import list_text_splits
from slimgate.core.data.tokens import TextReader, Tokenization
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.labels import Vocabulary
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.sentence_transformers import is_embedder
from slimgate.core.models.source import TeacherSource
from slimgate.core.tasks.classification import Classification
from slimgate.core.tasks.text import TEXT_KEYS, Encoder, build_text_teacher, text_axes, with_bias, with_tokenizer

_BACKBONES = ("Model", "ForMaskedLM", "ForPreTraining")


class TextClassification(Classification):
    keys = (*Classification.keys, *TEXT_KEYS, "data.pair_column")
    auto_class, wrapper = "AutoModelForSequenceClassification", Encoder

    def recognises(self, model_type: str, saved_as: str) -> bool:
        endings = ("ForSequenceClassification", *(_BACKBONES if hugging_face.has_head(model_type, "MASKED_LM") else ()))
        fits = saved_as.endswith(endings) and not saved_as.endswith("LMHeadModel")
        return fits and hugging_face.has_head(model_type, "SEQUENCE_CLASSIFICATION")

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        if hugging_face.has_head(listing.name, "CAUSAL_LM") and not hugging_face.has_head(listing.name, "MASKED_LM"):
            raise InputError(f"{repository} is a decoder with a classification head; slimgate takes only encoders.")
        listing = with_tokenizer(super().describe_saved(listing, repository, config), repository)
        headless = hugging_face.saved_as(config).endswith(_BACKBONES)
        return replace(listing, headless=headless, embeds=headless and is_embedder(repository))

    def better_for(self, source: TeacherSource, config: DataConfig) -> str | None:
        """The files of an embedder or a reranker also suit a classifier, so the data has a say."""
        one_score = source.architecture.args.get("num_labels") == 1 and not source.origin.labels
        if not (one_score or source.embeds) or not (root := fresh_path(config.path)).exists():
            return None
        table = first_table(root)
        if source.embeds:
            return None if has_classes(table, config.label_column) else "text-embedding"
        return "reranking" if query_columns(header(table)) and not config.text_column else None

    def build(self, source: TeacherSource, size: int | None, seed: int) -> tuple[nn.Module, Architecture, Tokenization]:
        return build_text_teacher(source, size, seed, heads=1)

    def vocabulary(self, labels: list[str] | None, outputs: int, trained: bool) -> Vocabulary:
        """By custom, a number in a table's label column counts the outputs. A folder's number may mean anything."""
        plain = Vocabulary.of(labels, outputs)
        if any(name.isdecimal() for (name,) in plain.names):
            return plain
        return Vocabulary([[name, str(output)] for output, (name,) in enumerate(plain.names)])

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_text_splits(path, columns, classifying=True)

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return TextReader(split, spec.labels, device, spec.preprocessing)

    def traced(self, model: Any, inputs: Inputs, has_heads: bool) -> tuple[nn.Module, Inputs]:
        return super().traced(with_bias(model) if has_heads else model, inputs, has_heads)

    def axes(self, inputs: Inputs) -> dict[str, dict[int, str]]:
        return text_axes(inputs, self.output)
