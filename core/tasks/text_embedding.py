"""One vector for each text, prompted, pooled and compared as sentence-transformers does."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from slimgate.core.base.errors import Fault
from slimgate.core.base.hashing import hash_tensors
from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import Entry, Reader
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.entry_readers import EmbeddedReader
from slimgate.core.data.ranked_files import INDEXED, list_embedded
from slimgate.core.data.tokens import Tokenization
from slimgate.core.feeding.unlike_text import varied_texts
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.sentence_transformers import open_embedder, read_embedder, weights_after_pooling
from slimgate.core.models.source import TeacherSource
from slimgate.core.serving.prompts import ROLES, prompt_names
from slimgate.core.tasks.embedder import Embedder, build_layers
from slimgate.core.tasks.embedding import Embedding, pair_similarities, similarities
from slimgate.core.tasks.measured import Measure
from slimgate.core.tasks.text import TEXT_KEYS, TrainedOnTexts, count_positions, with_tokenizer

_OF_A_TOWER: dict[str, Any] = {"pooling": "own", "normalize": False, "prompts": {}}
_RANKED = 10


class TextEmbedding(Embedding, TrainedOnTexts):
    keys = (*TEXT_KEYS, "data.pair_column", "data.label_column")
    auto_class, wrapper, heads = "AutoModel", Embedder, 0
    fewest, counted = "ten texts", "texts, or pairs whose scores differ"
    unlike_share = 0.5  # An embedder is given text on any subject.
    transformer_rate = 1.5e-3  # It has no noise of labels to fit, and learns from every value of its vector.
    least_variation = 0.01  # The vectors of some embedders all lie close together.
    most_stretch = 4.0  # A whole vector takes longer to match than a class does.

    @property
    def similarity(self) -> str:
        return _settings_of(self.spec.architecture).get("similarity", "cosine")

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        if "embedding" in listing.args:  # The recipe has named the pooling.
            return with_tokenizer(listing, repository)
        # This model is too large, or of an unknown family, whatever follows its pooling. So that is found first.
        listing = with_tokenizer(replace(listing, args=listing.args | {"embedding": _OF_A_TOWER}), repository)
        if hugging_face.tower_task(listing.name) == listing.task:
            # SigLIP reads its vector from the last place of a text that is padded to the full length.
            padding = {"padded": True} if listing.name == "siglip_text_model" else {}
            return replace(listing, preprocessing=listing.preprocessing | padding)

        saved = read_embedder(repository)
        found = listing.preprocessing | saved.tokenization
        found["sequence_length"] = min(found["sequence_length"], count_positions(listing))
        settings = saved.settings
        if settings["prompts"]:
            settings = settings | _prompt_tables(settings["prompts"], saved.prompt_tokens, found)
            found |= {"prompt_lengths": list(map(len, settings["prompt_ids"])), "most_tokens": settings["most_tokens"]}
        return replace(listing, args=listing.args | {"embedding": settings}, preprocessing=found)

    def build(self, source: TeacherSource, size: int | None, seed: int) -> tuple[nn.Module, Architecture, Any]:
        """transformers loads the encoder, and sentence-transformers the layers after the pooling."""
        settings = _settings_of(source.architecture)
        if not (source.weights and "layers" in settings):
            return super().build(source, size, seed)
        encoder_alone = source.architecture.model_copy(
            update={"args": source.architecture.args | {"embedding": settings | {"layers": []}}}
        )
        model: Any
        model, _, tokenization = super().build(source.model_copy(update={"architecture": encoder_alone}), size, seed)
        weights = weights_after_pooling(open_embedder(Path(source.adapter or source.weights).parent))
        if hash_tensors(weights) != settings["layers_sha256"]:
            raise Fault(f"The teacher {source.origin.id} has changed since this run began. Start it again.")
        model.after_pooling = build_layers(settings)
        model.after_pooling.load_state_dict(weights)
        return model, source.architecture, tokenization

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_embedded(path, columns)

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return EmbeddedReader(split, device, spec.preprocessing, _settings_of(spec.architecture))

    def other_splits(self) -> dict[str, Split]:
        samples = [Sample(f"varied text {number}", None, (text,)) for number, text in enumerate(varied_texts(), 1)]
        return {"varied text": Split(root="varied text", samples=samples, digest="")}

    def across(self, asking: torch.Tensor, indexed: torch.Tensor, truth: list[Entry]) -> list[Measure]:
        """The first text of a pair counts as the query."""
        if any(entry.sample.role == INDEXED for entry in truth):
            return [Measure("nDCG@10", np.array(self._search(asking, indexed, truth)))]
        if not all(entry.sample.scores for entry in truth):
            return []
        found = pair_similarities(asking[::2], indexed[1::2], self.similarity).numpy()
        return [
            Measure("Spearman", np.column_stack([found, [entry.sample.scores[0] for entry in truth[::2]]]), _spearman)
        ]

    def _search(self, asking: torch.Tensor, indexed: torch.Tensor, truth: list[Entry]) -> list[float]:
        """Gives each query's nDCG."""
        from sklearn.metrics import dcg_score  # Every run imports every task.

        documents = [number for number, entry in enumerate(truth) if entry.sample.role == INDEXED]
        places, index = {truth[number].sample.name: x for x, number in enumerate(documents)}, indexed[documents]
        gains = []
        for vector, entry in zip(asking, truth, strict=True):
            if not (query := entry.sample).relevant:
                continue
            grades = np.zeros(len(documents))
            grades[[places[name] for name in query.relevant]] = query.scores
            best = dcg_score([grades], [grades], k=_RANKED)
            scores = similarities(vector[None], index, self.similarity)[0].double().numpy()
            # Where the queries are documents too, BEIR never counts the one that has the query's own id.
            if (own := places.get("document " + query.name.removeprefix("query "))) is not None:
                grades[own], scores[own] = 0, scores.min() - 1
            gains.append(dcg_score([grades], [scores], k=_RANKED) / best)
        return gains


def _settings_of(architecture: Architecture) -> Any:
    return architecture.args["embedding"]


def _prompt_tables(prompts: dict[str, str], left_out: dict[str, int], preprocessing: dict[str, Any]) -> dict[str, Any]:
    """What the file needs to put the prompts before the texts. Each table has a row for each value of `prompt`."""
    tokenizer, in_text = (
        Tokenization.model_validate(preprocessing).open_tokenizer(truncate=False),
        prompt_names(prompts),
    )
    # The space that ends a prompt belongs to the next word's token.
    inserted = [tokenizer.encode(prompts.get(role, "").rstrip(), add_special_tokens=False).ids for role in ROLES]
    tables = {
        "prompt_ids": inserted + [[] for _ in in_text],
        "prompt_at": tokenizer.encode("a").sequence_ids.index(0),
        "most_tokens": preprocessing["sequence_length"],
    }
    return tables | ({"unpooled_tokens": [left_out.get(role, 0) for role in (*ROLES, *in_text)]} if left_out else {})


def _spearman(pairs: np.ndarray) -> float:
    from scipy.stats import spearmanr

    return spearmanr(*pairs.T).statistic if np.ptp(pairs, 0).all() else 0.0
