"""A causal language model, which predicts each next token and is served with a cache."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import Augmentation, DataConfig, Workload
from slimgate.core.data.batch import IDS, MASK, Batch, Inputs, Reader
from slimgate.core.data.chats import CHAT
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.text_files import list_text_splits
from slimgate.core.data.tokens import Tokenization, WindowReader
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import held_out_quality
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.fused_attention import attention_bias, use_attention
from slimgate.core.models.generation_files import save_genai_config, save_stock
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing, fetch, read_json
from slimgate.core.models.libraries.sentence_transformers import is_embedder
from slimgate.core.models.source import TeacherSource
from slimgate.core.serving.graphs import MAIN, PAST, PRESENT
from slimgate.core.structure.layers import Causal
from slimgate.core.tasks.choice import Choice
from slimgate.core.tasks.plugin import Predictor, Runs, TeacherOptions
from slimgate.core.tasks.text import LANGUAGE_MODEL_KEYS, build_text_teacher, token_positions, with_tokenizer

# Keys and values by layer, each as (batch, head, token, channel).
_Cache = dict[int, tuple[torch.Tensor, torch.Tensor]]


class LanguageModel(Causal):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> torch.Tensor:
        return _call(self.model, input_ids, attention_mask).logits

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.generate(*args, **kwargs)

    def states(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        """What `head` turns into logits."""
        return _call(self.model.base_model, input_ids, attention_mask).last_hidden_state

    @property
    def head(self) -> nn.Linear:  # type: ignore[override]
        return self.model.get_output_embeddings()

    @property
    def embedding(self) -> nn.Embedding:
        return self.model.get_input_embeddings()


def _call(model: nn.Module, ids: torch.Tensor, mask: torch.Tensor | None) -> Any:
    positions = None if mask is None else token_positions(mask)
    return model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False, return_dict=True)


class TextGeneration(Choice):
    keys = (
        *Choice.keys,
        *LANGUAGE_MODEL_KEYS,
        "data.report_windows",
        "data.only_similar_text",
        "workload.phase",
        "workload.logits",
        "target.max_perplexity_rise",
        "pruning.uniform",
        "finetune.shard",
    )
    labels_itself, phases, fewest = True, ("prefill", "decode"), "5,000 characters"
    # Warmer, the vocabulary's tail would outweigh the likely tokens. With a target for each, features help less.
    temperature, feature_weight = 1.0, 2.0
    pruning_price = 10.0
    auto_class, wrapper = "AutoModelForCausalLM", LanguageModel

    def recognises(self, model_type: str, saved_as: str) -> bool:
        endings = ("ForCausalLM",) if hugging_face.has_head(model_type, "MASKED_LM") else ("ForCausalLM", "Model")
        is_translator = saved_as.endswith("MTModel")  # Marian has a decoder that could stand alone.
        return saved_as.endswith(endings) and not is_translator and hugging_face.has_head(model_type, "CAUSAL_LM")

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        if is_embedder(repository):
            raise InputError(f"sentence-transformers has saved {repository}, so its model.task is text-embedding.")
        listing = with_tokenizer(listing, repository, stays_in_bf16=True)
        if listing.compact and (config.get("dtype") or config.get("torch_dtype")) != "bfloat16":
            log.warning("So large a model is held in bf16, which rounds the weights of %s.", repository)
        return _with_all_ends(listing, repository)

    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        model, architecture, tokenization = build_text_teacher(source, options.size, options.seed, heads=0)
        architecture = _as_tied(architecture, model)
        spec = ModelSpec(architecture=architecture, preprocessing=tokenization, labels=[])
        return Bundle(model.eval(), spec), options.train is True or (options.train == "auto" and source.weights is None)

    def check_teacher(self, teacher: Bundle, feed: Feed, trained_here: bool) -> None:
        log.info("The teacher's perplexity on held-out text is %.1f.", held_out_quality(teacher, feed).perplexity)

    def lacks_chats(self, source: TeacherSource, train: Split) -> bool:
        has_template = Tokenization.model_validate(source.preprocessing).has_chat_template
        return has_template and source.is_trained and all(sample.role != CHAT for sample in train.samples)

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_text_splits(path, columns, classifying=False)

    def most_scored(self, config: DataConfig) -> int | None:
        return config.report_windows

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return WindowReader(split, device, spec.preprocessing)

    def contest(
        self, old: Predictor, new: Predictor, teacher: Predictor | None, batches: Iterable[Batch]
    ) -> tuple[str, float, float]:
        def nats_saved(window: Any) -> float:
            before, after = (self.label_loss(model(window.inputs), window.targets).item() for model in (old, new))
            return before - after

        # Tokens of one window are not independent, so each window counts once.
        return "perplexity", *perplexity_gain(np.array([nats_saved(x) for y in batches for x in y.split(len(y))]))

    def save_for_others(self, folder: Path, bundle: Bundle) -> list[str]:
        model: Any = bundle.model.model
        names, spec = save_stock(folder, model) if bundle.spec.stock else [], bundle.spec
        if not bundle.onnx:
            return names
        assert isinstance(spec.preprocessing, Tokenization)
        return (
            save_genai_config(folder, bundle.onnx.graph().graph, model.config, spec.preprocessing, spec.device) + names
        )

    def traced(self, model: Any, inputs: Inputs, has_heads: bool) -> tuple[nn.Module, Inputs]:
        return _with_cache(model, Inputs(inputs.tensors | {IDS: inputs.tensors[IDS][:, 2:]}))

    def axes(self, inputs: Inputs) -> dict[str, dict[int, str]]:
        past = [name for name in inputs.tensors if name.startswith(PAST)]
        return {
            IDS: {0: "batch", 1: "length"},
            MASK: {0: "batch", 1: "total_length"},
            **{name: {0: "batch", 2: "past_length"} for name in past},
            self.output: {0: "batch", 1: "length"},
            **{name.replace(PAST, PRESENT): {0: "batch", 2: "total_length"} for name in past},
        }

    def replay(self, runs: Runs, inputs: Inputs) -> np.ndarray:
        """The second call reads the cache of the first."""
        run, (ids, mask) = runs[MAIN], inputs.arrays().values()
        split = max(1, ids.shape[1] - 2)
        cache = {x.replace(PRESENT, PAST): y for x, y in run({IDS: ids[:, :split], MASK: mask[:, :split]}).items()}
        first = cache.pop(self.output)
        return np.concatenate([first, run({IDS: ids[:, split:], MASK: mask} | cache)[self.output]], 1)

    def timed_inputs(self, inputs: Inputs, workload: Workload) -> Inputs:
        """In decoding, all tokens but the last are in the cache."""
        return Inputs(inputs.tensors | {IDS: inputs.tensors[IDS][:, -1:]}) if workload.phase == "decode" else inputs

    def timed_module(self, model: Any, inputs: Inputs, workload: Workload) -> tuple[nn.Module, Inputs]:
        return _with_cache(model, inputs) if workload.phase == "decode" else (model, inputs)


def _as_tied(architecture: Architecture, model: Any) -> Architecture:
    """Loading unties a head that has weights of its own, and every later copy of the model must be built so."""
    config = model.model.config
    if not getattr(config, "tie_word_embeddings", False) or model.head.weight is model.embedding.weight:
        return architecture
    log.info("The head was tuned apart from the embedding, so the two are not tied.")
    config.tie_word_embeddings = False
    return architecture.model_copy(update={"args": architecture.args | {"tie_word_embeddings": False}})


def _with_all_ends(listing: Listing, repository: str | Path) -> Listing:
    """A chat model may name the token that ends a turn only in its settings for generation."""
    try:
        settings = read_json(fetch(repository, "generation_config.json"))
    except InputError:
        return listing
    own, more = (
        [x for x in np.ravel(y.get("eos_token_id", [])).tolist() if x is not None] for y in (listing.args, settings)
    )
    ends = list(dict.fromkeys(own + more))
    return listing if ends == own else replace(listing, args=listing.args | {"eos_token_id": ends})


def _with_cache(model: LanguageModel, inputs: Inputs) -> tuple[nn.Module, Inputs]:
    step = CachedStep(model.model)
    return step, step.with_blank_cache(inputs)


def perplexity_gain(nats_saved: np.ndarray) -> tuple[float, float]:
    """Percent, and a paired t-test over the windows."""
    from scipy import stats

    p_value = float(stats.ttest_1samp(nats_saved, 0, alternative="greater").pvalue)
    return 100 * (1 - math.exp(-nats_saved.mean())), 1.0 if math.isnan(p_value) else p_value


class CachedStep(nn.Module):
    """Takes over `model`. Layers differ in their numbers of heads, and one without attention has no cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        use_attention(model, cached_attention)
        self._blank: _Cache = {}
        self._dtype = next(x.dtype for x in model.parameters() if x.ndim == 1)  # Matrices may be held in another.
        token = torch.ones(1, 1, dtype=torch.long, device=model.device)
        with torch.no_grad():
            self._run(token, token, self._blank)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, *past: torch.Tensor) -> tuple[Any, ...]:
        """The mask covers the cached tokens and the new ones."""
        cache = dict(zip(self._blank, zip(past[::2], past[1::2], strict=True), strict=True))
        logits = self._run(input_ids, attention_mask, cache)
        return logits, *(tensor for layer in self._blank for tensor in cache[layer])

    def with_blank_cache(self, inputs: Inputs) -> Inputs:
        """Zeros for the tokens that the mask has beyond the ids."""
        length = inputs.tensors[MASK].shape[1] - inputs.tensors[IDS].shape[1]
        cache = {
            f"{PAST}.{layer}.{part}": x.new_zeros(inputs.samples, x.shape[1], length, x.shape[3])
            for layer, pair in self._blank.items()
            for part, x in zip(("key", "value"), pair, strict=True)
        }
        return Inputs(inputs.tensors | cache)

    def _run(self, ids: torch.Tensor, mask: torch.Tensor, cache: _Cache) -> torch.Tensor:
        places, cached = torch.arange(mask.shape[1], device=mask.device), mask.shape[1] - ids.shape[1]
        visible = (places <= places[cached:, None]) & mask[:, None, None].bool()
        return self.model(
            input_ids=ids,
            attention_mask=attention_bias(visible).to(self._dtype),
            position_ids=token_positions(mask)[:, cached:],
            use_cache=False,
            return_dict=True,
            slimgate_cache=cache,
        ).logits


def cached_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor,
    scaling: float,
    slimgate_cache: _Cache,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Computes attention in standard operators.

    Queries broadcast over the keys that they share, so the cache is never repeated.
    """
    groups, heads, size = int(key.shape[1]), int(query.shape[1]), int(query.shape[3])
    if past := slimgate_cache.get(module.layer_idx):
        key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
    slimgate_cache[module.layer_idx] = key, value
    grouped = (query * scaling).reshape(query.shape[0], groups, heads // groups, -1, size)
    weights = (grouped @ key.transpose(2, 3)[:, :, None] + bias[:, :, None]).softmax(-1)
    return (weights @ value[:, :, None]).reshape(query.shape[0], heads, -1, size).transpose(1, 2), None
