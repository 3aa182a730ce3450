"""What other libraries need beside a language model's bundle: onnxruntime-genai, and stock transformers."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from safetensors.torch import save_file
from torch import nn

from slimgate.core.data.batch import IDS, MASK
from slimgate.core.data.tokens import Tokenization
from slimgate.core.models.onnx_file import ONNX
from slimgate.core.serving.graphs import PAST, PRESENT
from slimgate.core.structure.families.decoders import stock_settings

GENAI_CONFIG = "genai_config.json"
STOCK_FILES = ("config.json", "model.safetensors")


def save_genai_config(
    folder: Path, graph: onnx.GraphProto, config: Any, tokens: Tokenization, device: str
) -> list[str]:
    """That library gives all layers one shape of cache, so a model with several has no such file."""
    keys = {x.name: [size.dim_value for size in x.type.tensor_type.shape.dim] for x in graph.input if ".key" in x.name}
    if list(keys) != [f"{PAST}.{n}.key" for n in range(len(keys))] or len(set(map(tuple, keys.values()))) > 1:
        return []
    _, groups, _, size = keys[f"{PAST}.0.key"]
    pad_id = _padding_token(tokens, config)
    end, longest = pad_id if config.eos_token_id is None else config.eos_token_id, config.max_position_embeddings
    sharing = config.num_attention_heads // getattr(config, "num_key_value_heads", config.num_attention_heads)
    decoder = {
        "filename": ONNX,
        "session_options": {"provider_options": [{"cuda": {}}] if device == "cuda" else []},
        "head_size": size,
        "hidden_size": config.hidden_size,
        "num_attention_heads": groups * sharing,
        "num_key_value_heads": groups,
        "num_hidden_layers": len(keys),
        "inputs": {IDS: IDS, MASK: MASK, "past_key_names": f"{PAST}.%d.key", "past_value_names": f"{PAST}.%d.value"},
        "outputs": {"logits": "logits", **{f"present_{x}_names": f"{PRESENT}.%d.{x}" for x in ("key", "value")}},
    }
    model = {"type": "decoder", "context_length": longest, "vocab_size": config.vocab_size, "decoder": decoder}
    model |= {"bos_token_id": config.bos_token_id or 0, "eos_token_id": end, "pad_token_id": pad_id}
    # Only the fused attention, which lies in a branch, can write to the cache that it reads.
    search = {"max_length": longest, "past_present_share_buffer": any(node.op_type == "If" for node in graph.node)}
    (folder / GENAI_CONFIG).write_text(json.dumps({"model": model, "search": search}, indent=2), encoding="utf-8")
    return [GENAI_CONFIG]


def _padding_token(tokens: Tokenization, config: Any) -> int:
    """onnxruntime-genai masks this token wherever it stands, so it should be one that no prompt holds."""
    added = json.loads(tokens.files["tokenizer.json"])["added_tokens"]
    special = {token["id"]: token["content"] for token in added if token["special"] and token["id"] < config.vocab_size}
    ends, template = np.ravel(config.eos_token_id).tolist(), tokens.files.get("chat_template.jinja", "")
    unused = [x for x, text in special.items() if x not in (config.bos_token_id, *ends) and text not in template]
    choices = unused or list(special) or [tokens.pad_id]
    return tokens.pad_id if tokens.pad_id in choices else choices[-1]


def save_stock(folder: Path, model: Any) -> list[str]:
    """Saves a model whose layers are all alike, so that stock transformers loads it."""
    config = type(model.config).from_dict(model.config.to_dict() | stock_settings(model))
    config.architectures, config.dtype = [type(model).__name__], model.get_input_embeddings().weight.dtype
    config.to_json_file(folder / STOCK_FILES[0])
    # A tied head is left out, and GPT-2 stores its matrices transposed.
    layers = model.base_model.named_modules(prefix=model.base_model_prefix) if config.model_type == "gpt2" else ()
    turned = {f"{name}.weight" for name, layer in layers if isinstance(layer, nn.Linear)}
    state = {name: (x.T if name in turned else x).detach().contiguous() for name, x in model.named_parameters()}
    save_file(state, folder / STOCK_FILES[1], {"format": "pt"})
    return list(STOCK_FILES)
