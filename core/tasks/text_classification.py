"""One class for each text, or for each pair of texts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from slimgate.core.base.mirror import fresh_path
from slimgate.core.config.recipe import Augmentation, DataConfig
from slimgate.core.data.batch import Reader
from slimgate.core.data.column_names import find_columns, query_columns
from slimgate.core.data.dataset import Split
from slimgate.core.data.ranked_files import first_table, has_classes, has_fractions
from slimgate.core.data.tokens import TextReader
from slimgate.core.data.value_columns import Numbers
from slimgate.core.models.labels import LabelNames
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.sentence_transformers import is_embedder
from slimgate.core.models.source import TeacherSource
from slimgate.core.tasks.classification import Classification
from slimgate.core.tasks.text import BACKBONES, TEXT_KEYS, OnTexts, as_encoder


class TextClassification(OnTexts, Classification):
    keys = (*Classification.keys, *TEXT_KEYS, "data.pair_column")
    variants = {"multi-label": "text-multi-label", "regression": "text-regression"}

    def recognises(self, model_type: str, saved_as: str) -> bool:
        endings = ("ForSequenceClassification", *(BACKBONES if hugging_face.has_head(model_type, "MASKED_LM") else ()))
        fits = saved_as.endswith(endings) and not saved_as.endswith("LMHeadModel")
        return fits and hugging_face.has_head(model_type, "SEQUENCE_CLASSIFICATION")

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        listing = as_encoder(super().describe_saved(listing, repository, config), repository, config)
        return replace(listing, embeds=listing.headless and is_embedder(repository))

    def better_for(self, source: TeacherSource, config: DataConfig) -> str | None:
        """The files of an embedder, a reranker or a regressor also suit a classifier, so the data has a say."""
        return self._scoring_task(source, config) or super().better_for(source, config)

    def _scoring_task(self, source: TeacherSource, config: DataConfig) -> str | None:
        one_score = source.architecture.args.get("num_labels") == 1 and not source.origin.labels
        if not (one_score or source.embeds) or not (root := fresh_path(config.path)).exists():
            return None
        table = first_table(root, config)
        if source.embeds:
            return None if has_classes(table, config.label_column) else "text-embedding"
        if query_columns(names := table.columns) and not config.text_column:
            return "reranking"
        if has_classes(table, config.label_column):
            return None
        scored = find_columns(names, [config.label_column] if config.label_column else Numbers.scores)
        return "text-regression" if scored and has_fractions(table, scored[0]) else None

    def vocabulary(self, labels: list[str] | None, outputs: int, trained: bool) -> LabelNames:
        return LabelNames.of(labels, outputs).with_numbers()

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return TextReader(split, spec.labels, device, spec.preprocessing)
