"""One vector for each text, prompted, pooled and normalised as sentence-transformers does."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import Reader, Row
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.ranked_files import INDEXED, list_embedded
from slimgate.core.data.row_readers import EmbeddedReader
from slimgate.core.data.sources import MOST_HELD_OUT
from slimgate.core.data.text_files import line_samples
from slimgate.core.data.tokens import Tokenization
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.sentence_transformers import read_embedder
from slimgate.core.serving.whole_samples import ROLES
from slimgate.core.tasks.embedding import Embedding
from slimgate.core.tasks.measured import Measure
from slimgate.core.tasks.text import TEXT_KEYS, Encoder, TrainedOnTexts, with_tokenizer

_VARIED_TEXTS = Path(__file__).with_name("varied_texts.txt")
_OF_A_TOWER: dict[str, Any] = {"pooling": "own", "normalize": False, "prompts": {}}


class Embedder(Encoder):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        model.pooler = None  # BERT's own, which sentence-transformers never reads.

    def forward(
        self, input_ids: torch.Tensor, attention_mask: Any = None, token_type_ids: Any = None, prompt: Any = None
    ) -> torch.Tensor:
        if not (prompts := self.model.config.embedding.get("prompt_ids")):
            return super().forward(input_ids, attention_mask, token_type_ids)
        if token_type_ids is not None and token_type_ids.ndim == 1:  # By position, for a model with no types.
            token_type_ids, prompt = None, token_type_ids
        prompt = torch.zeros_like(input_ids[:, 0]) if prompt is None else prompt
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        longest = max(map(len, prompts))
        own = input_ids.new_tensor([ids + [0] * (longest - len(ids)) for ids in prompts])[prompt]
        count = input_ids.new_tensor([[len(ids)] for ids in prompts])[prompt]
        # All prompts take the room of the longest, and each text then closes up to its own.
        places = torch.ones_like(torch.cat([own, input_ids], 1)).cumsum(1) - 1
        sources, last = torch.where(places <= count, places, places + longest - count), places[:, -1:]

        def inserted(tokens: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
            joined = torch.cat([tokens[:, :1], part, tokens[:, 1:]], 1).gather(1, torch.minimum(sources, last))
            return (joined * (sources <= last))[:, : self.model.config.embedding["most_tokens"]]

        types = None if token_type_ids is None else inserted(token_type_ids, 0 * own)
        return super().forward(inserted(input_ids, own), inserted(mask, 0 * own + 1), types)

    def finish(self, output: Any, mask: torch.Tensor) -> torch.Tensor:
        states, settings = output.last_hidden_state, self.model.config.embedding
        if settings["pooling"] == "own":
            return output.get("text_embeds", output.get("pooler_output"))
        weights = mask[..., None].to(states.dtype)
        if settings["pooling"] == "cls":
            pooled = states[:, 0]
        elif settings["pooling"] == "max":
            pooled = (states - 1e4 * (1 - weights)).amax(1)
        else:
            count = weights.sum(1, keepdim=True)
            pooled = (states * (weights / (count if settings["pooling"] == "mean" else count.sqrt()))).sum(1)
        return functional.normalize(pooled, dim=1) if settings["normalize"] else pooled


class TextEmbedding(Embedding, TrainedOnTexts):
    keys = (*TEXT_KEYS, "data.pair_column", "data.label_column")
    auto_class, wrapper, heads = "AutoModel", Embedder, 0
    fewest, counted = "ten texts", "texts, or pairs whose scores differ"
    most_stretch = 4.0  # A whole vector takes longer to match than a class does.

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        is_tower = hugging_face.tower_task(listing.name) == listing.task
        settings, longest = (_OF_A_TOWER, None) if is_tower else read_embedder(repository)
        listing = with_tokenizer(listing, repository)
        # SigLIP reads its vector from the last place of a text that is padded to the full length.
        found = listing.preprocessing | ({"padded": True} if listing.name == "siglip_text_model" else {})
        found = found | {"sequence_length": min(filter(None, [found["sequence_length"], longest]))}
        if settings["prompts"]:
            tokenizer = Tokenization.model_validate(found).open_tokenizer(truncate=False)
            prompts = [settings["prompts"].get(role, "").rstrip() for role in ROLES]
            ids = [tokenizer.encode(prompt, add_special_tokens=False).ids for prompt in prompts]
            settings = settings | {"prompt_ids": ids, "most_tokens": found["sequence_length"]}
            found |= {"prompt_lengths": list(map(len, ids))}
        return replace(listing, args=listing.args | {"embedding": settings}, preprocessing=found)

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_embedded(path, columns)

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return EmbeddedReader(split, device, spec.preprocessing, spec.architecture.args["embedding"]["prompts"])

    def other_splits(self) -> dict[str, Split]:
        return {
            "varied text": Split(root=str(_VARIED_TEXTS), samples=line_samples(_VARIED_TEXTS, MOST_HELD_OUT), digest="")
        }

    def across(self, asking: torch.Tensor, indexed: torch.Tensor, truth: list[Row]) -> list[Measure]:
        """The first text of a pair counts as the query."""
        from sklearn.metrics import ndcg_score  # Every run imports every task.

        if documents := [n for n, row in enumerate(truth) if row.sample.role == INDEXED]:
            place, index, gains = {truth[n].sample.name: x for x, n in enumerate(documents)}, indexed[documents], []
            for vector, (_, _, query, _) in zip(asking, truth, strict=True):
                if query.relevant:
                    grades = np.zeros(len(documents))
                    grades[[place[name] for name in query.relevant]] = query.scores
                    gains.append(ndcg_score([grades], [(index @ vector).numpy()], k=10))
            return [Measure("nDCG@10", np.array(gains))]
        if not all(row.sample.scores for row in truth):
            return []
        cosines, scores = (asking[::2] * indexed[1::2]).sum(1).numpy(), [row.sample.scores[0] for row in truth[::2]]
        return [Measure("Spearman", np.column_stack([cosines, scores]), _spearman)]


def _spearman(pairs: np.ndarray) -> float:
    from scipy.stats import spearmanr

    return spearmanr(*pairs.T).statistic if np.ptp(pairs, 0).all() else 0.0
