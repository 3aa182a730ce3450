"""A model's tokenizer in llama.cpp's terms.

llama.cpp does not read tokenizer.json. It has rules of its own for splitting a text, which a file only names.
So each set of rules is tried, and the first that gives the tokenizer's own ids is written.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache, cached

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import quiet
from slimgate.core.data.tokens import TOKENIZER, Tokenization
from slimgate.core.feeding.teacher_chats import end_tokens
from slimgate.core.models.model_file import GgufFile
from slimgate.core.serving import llama_cpp
from slimgate.core.serving.chat import ChatTemplate

_SPLITTING_RULES = ("gpt-2", "smollm", "qwen2", "llama-bpe", "tekken", "gpt-4o", "starcoder", "falcon", "dbrx")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# The rules differ in digits, contractions, capitals, runs of white space and other scripts.
_TRIED_TEXTS = (
    "The bridge was opened in 1932, and it's 1149.5 m long; we'd say THEY'RE wrong (by 20%).",
    "def areaOf(width,height):\n    return width*height  # m2\n\n\n\tx = [1000000,  2]\r\n",
    "Größe und café, déjà vu... Привет! 你好。 こんにちは 🙂🙂 a/b_c-d $15 --> end?!\n",
)


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[int]
    merges: list[str]
    scores: list[float]  # Only a tokenizer in SentencePiece's manner has these, in place of rules and merges.
    rules: str
    prefixes_space: bool

    def write(self, writer: Any) -> None:
        writer.add_tokenizer_model("llama" if self.scores else "gpt2")
        writer.add_tokenizer_pre(self.rules)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        writer.add_token_merges(self.merges)
        writer.add_token_scores(self.scores)
        writer.add_add_space_prefix(self.prefixes_space)


def write_tokenizer(writer: Any, tokenization: Tokenization, config: Any) -> None:
    _fitting_vocabulary(tokenization, config.vocab_size).write(writer)
    tokenizer, named = tokenization.bare_tokenizer(), ChatTemplate(tokenization.files).tokens
    word = tokenizer.encode("a")
    has_start = bool(word.special_tokens_mask[0])
    writer.add_add_bos_token(has_start)
    writer.add_add_eos_token(bool(word.special_tokens_mask[-1]))

    ends = end_tokens(tokenization, config)
    for add, end in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends, strict=False
    ):
        add(end)
    if (start := word.ids[0] if has_start else config.bos_token_id) is not None:
        writer.add_bos_token_id(start)
    if (unknown := tokenizer.token_to_id(named.get("unk_token", ""))) is not None:
        writer.add_unk_token_id(unknown)
    if template := tokenization.files.get("chat_template.jinja"):
        writer.add_chat_template(template)


@cached(LRUCache(1), key=lambda tokenization, size: (tokenization.files[TOKENIZER], size))
def _fitting_vocabulary(tokenization: Tokenization, size: int) -> Vocabulary:
    tokenizer = tokenization.bare_tokenizer()
    wanted = [tokenizer.encode(text, add_special_tokens=False).ids for text in _TRIED_TEXTS]
    for vocabulary in _candidates(json.loads(tokenizer.to_str()), size):
        file = _file_of(vocabulary)
        if llama_cpp.tokenize(file.path, _TRIED_TEXTS) == wanted:
            return vocabulary
    raise InputError(
        "None of llama.cpp's tokenizers that slimgate knows splits a text as this model's does, so a GGUF file "
        "would read other tokens than the model was trained on. Use workload.runtime=onnxruntime."
    )


def _candidates(definition: dict[str, Any], size: int) -> Iterator[Vocabulary]:
    from gguf import TokenType

    if (model := definition["model"])["type"] != "BPE":
        return
    # A model may have more rows than its tokenizer has tokens.
    tokens, types = [f"[PAD{number}]" for number in range(size)], [int(TokenType.UNUSED)] * size
    for token, number in model["vocab"].items():
        is_byte = model["byte_fallback"] and _BYTE.fullmatch(token)
        if number < size:
            tokens[number], types[number] = token, int(TokenType.BYTE if is_byte else TokenType.NORMAL)
    for added in (added for added in definition["added_tokens"] if added["id"] < size):
        # llama.cpp prints such a token as it is, so Gemma's runs of spaces must be spelt as spaces.
        tokens[added["id"]] = added["content"].replace("▁", " ") if set(added["content"]) == {"▁"} else added["content"]
        types[added["id"]] = int(TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)

    if not model["byte_fallback"]:
        merges = [" ".join(pair) for pair in model["merges"]]
        yield from (Vocabulary(tokens, types, merges, [], rules, False) for rules in _SPLITTING_RULES)
    elif types.count(TokenType.BYTE) >= 255:  # Without those, llama.cpp would end the process. Gemma spells the tab.
        # llama.cpp merges first the pair that gives the token with the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
        yield from (Vocabulary(tokens, types, [], scores, "default", prefixes) for prefixes in (True, False))


@quiet()
def _file_of(vocabulary: Vocabulary) -> GgufFile:
    from gguf import GGUFWriter

    writer = GGUFWriter((file := GgufFile()).path, "llama")
    vocabulary.write(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return file
