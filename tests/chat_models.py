"""Tiny instruct models that llama.cpp can run: their widths are whole blocks, and their tokenizers read any text."""

import json

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from slimgate.core.feeding.teacher_chats import REPORTED_PROMPTS
from tests.support import load_model
from tests.texts import DECODERS, WORDS, save_text_model

LENGTH = 48
TEMPLATE = "{% for x in messages %}<|turn|>{{ x.content }}</s>{% endfor %}{{ '<|turn|>' if add_generation_prompt }}"
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<|turn|>"]
_TEXTS = [*REPORTED_PROMPTS, *[" ".join(WORDS[4:]), "In 1932 and 1149 it's 1000000,  2 (by 20%).\n\n\n"] * 9]
# How Qwen splits a text: each digit alone, and contractions in any case.
_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 256}
_PHI_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5] * 3,
    "long_factor": [2.0, 9.0] * 3,
    "rope_theta": 100.0,
}
_LLAMA_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "gpt2": {"n_embd": 64, "n_head": 4, "n_inner": 256},
    "llama": _SIZES
    | DECODERS["llama"]
    | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | _LLAMA_ROPE},
    "mistral": _SIZES | {"sliding_window": 64, "tie_word_embeddings": False},
    "qwen2": _SIZES | {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}},
    "qwen3": _SIZES | {"head_dim": 32},
    "gemma3_text": _SIZES
    | DECODERS["gemma3_text"]
    | {"query_pre_attn_scalar": 40, "num_hidden_layers": 6, "sliding_window_pattern": 6},
    "phi3": _SIZES
    | {"rope_parameters": _PHI_ROPE | {"partial_rotary_factor": 0.75}}
    | {"original_max_position_embeddings": 256, "max_position_embeddings": 1024},
}


def byte_level_tokenizer(like_qwen=False):
    tokenizer = Tokenizer(models.BPE())
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not like_qwen)
    splitting = [pre_tokenizers.Split(Regex(_QWEN), "isolated")] if like_qwen else []
    # Merges that were learnt with GPT-2's splitting join digits, which Qwen's then keeps apart.
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"initial_alphabet": in_bytes.alphabet(), "special_tokens": _SPECIAL, "show_progress": False}
    tokenizer.train_from_iterator(_TEXTS, trainers.BpeTrainer(vocab_size=500, **options))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splitting, in_bytes])
    return tokenizer


def sentencepiece_tokenizer():
    """As that of Llama 2."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(_TEXTS, trainers.BpeTrainer(vocab_size=500, special_tokens=special))
    definition = json.loads(tokenizer.to_str())
    definition |= {"added_tokens": definition["added_tokens"][: len(_SPECIAL)], "pre_tokenizer": None}
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return tokenizer


def save_chat_model(folder, kind="llama", tokenizer=None, **args):
    settings = {"vocab_size": 504, "eos_token_id": 2, "max_position_embeddings": 96} | FAMILIES[kind] | args
    model = save_text_model(folder, kind, **settings)
    named = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), _SPECIAL, strict=False))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer or byte_level_tokenizer(), chat_template=TEMPLATE, **named
    ).save_pretrained(folder)
    return model


def chat_teacher(folder, kind="llama", tokenizer=None, **args):
    save_chat_model(folder, kind, tokenizer, **args)
    return load_model(folder, [], image_size=LENGTH)[0]
