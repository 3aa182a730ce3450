"""Tiny text models of transformers, and texts for them."""

import csv
import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support import load_model

MOODS = {"bad": ["dull", "poor", "weak"], "good": ["fine", "great", "witty"]}
FILLERS = ["a", "and", "but", "film", "is", "it", "plot", "the", "this", "very", "was"]
WORDS = ["<s>", "<pad>", "</s>", "<unk>", *FILLERS, *MOODS["bad"], *MOODS["good"]]
LENGTH = 16

_LAYERS = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 6, "intermediate_size": 64}
CLASSIFIERS = {
    "bert": _LAYERS,
    "roberta": _LAYERS | {"type_vocab_size": 1},
    "xlm-roberta": _LAYERS | {"type_vocab_size": 1},
    "distilbert": {"dim": 48, "n_layers": 3, "n_heads": 6, "hidden_dim": 64},
}
GENERATORS = {
    "gpt2": {"n_embd": 48, "n_layer": 3, "n_head": 6, "n_inner": 64},
    "llama": _LAYERS | {"num_key_value_heads": 3, "tie_word_embeddings": True},
}
FAMILIES = CLASSIFIERS | GENERATORS
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [1.5, 3.0, 9.0], "rope_theta": 100.0}
# What each has beyond Llama.
DECODERS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4, "tie_word_embeddings": False},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "qwen3": {"head_dim": 16},
    "gemma3_text": {"head_dim": 16, "sliding_window": 4, "sliding_window_pattern": 3, "query_pre_attn_scalar": 20},
    "phi3": {
        "rope_parameters": _LONG_ROPE | {"partial_rotary_factor": 0.75},
        "original_max_position_embeddings": 12,
        "max_position_embeddings": 64,
    },
}


def save_text_model(folder, kind, factory=None, **args):
    """Weights are large and norms random, so that every part of the model shows in its output."""
    classifies = kind in CLASSIFIERS
    shared = {"vocab_size": len(WORDS), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": None}
    labels = {"id2label": {0: "BAD", 1: "GOOD"}} if classifies else {}
    settings = FAMILIES.get(kind, GENERATORS["llama"]) | shared | labels | {"initializer_range": 0.12} | args
    usual = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = (factory or usual).from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    _tokenizer(classifies).save_pretrained(folder)
    return model


def save_embedder(folder, kind="bert", pooling="mean_tokens", normalize=True, general=None, **args):
    """As older releases of sentence-transformers saved one."""
    model = save_text_model(folder, kind, transformers.AutoModel, **args)
    modules = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalize else {})
    files = {
        "modules": [
            {"idx": number, "name": str(number), "type": f"sentence_transformers.models.{name}", "path": path}
            for number, (name, path) in enumerate(modules.items())
        ],
        "1_Pooling/config": {
            "word_embedding_dimension": 48,
            "pooling_mode_mean_tokens": False,
            f"pooling_mode_{pooling}": True,
        },
        "sentence_bert_config": {"max_seq_length": 32},
        **({"config_sentence_transformers": general} if general else {}),
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return model


def save_reranker(folder, **args):
    return save_text_model(folder, "bert", id2label={0: "LABEL_0"}, **args)


def write_table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_pairs(path, count=200):
    """The score is the number of words that the two share."""
    rng = np.random.default_rng(0)
    pairs = [[rng.choice(WORDS[4:], rng.integers(2, 7)) for _ in "ab"] for _ in range(count)]
    rows = [(" ".join(a), " ".join(b), len({*a} & {*b}) + 0.5) for a, b in pairs]
    return write_table(path, ["sentence1", "sentence2", "score"], rows)


def write_passages(path, queries=40):
    """A passage is relevant if it has its query's first word."""
    rng, rows = np.random.default_rng(0), []
    for query in (rng.choice(WORDS[4:], 4) for _ in range(queries)):
        passages = [rng.choice(WORDS[4:], rng.integers(3, 9)) for _ in range(8)]
        rows += [(" ".join(query), " ".join(x), int(query[0] in x)) for x in passages]
    return write_table(path, ["query", "passage", "label"], rows)


def text_teacher(folder, kind, **args):
    save_text_model(folder, kind, **args)
    return load_model(folder, list(MOODS) if kind in CLASSIFIERS else [], image_size=LENGTH)[0]


def _tokenizer(classifies):
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    single = "<s> $A </s>" if classifies else "<s> $A"
    tokenizer.post_processor = processors.TemplateProcessing(single, f"{single} $B:1", [("<s>", 0), ("</s>", 2)])
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    names = ["input_ids", *(["token_type_ids"] if classifies else []), "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_max_length=64, model_input_names=names, **special
    )


def write_reviews(path, count=300):
    """One word in each text gives its class away."""
    rng = np.random.default_rng(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for label in rng.choice(list(MOODS), count):
            words = [*rng.choice(FILLERS, rng.integers(1, 10)), rng.choice(MOODS[label])]
            writer.writerow([" ".join(rng.permutation(words)), label])
    return path


def write_prose(path, lines=700):
    """Each word limits the next, which a language model can learn."""
    rng = np.random.default_rng(0)
    choices = [["the", "this"], ["film", "plot"], ["is", "was"], ["very"], MOODS["bad"] + MOODS["good"]]
    path.write_text("".join(" ".join(rng.choice(words) for words in choices) + "\n" for _ in range(lines)))
    return path
