"""What llama.cpp must be told of each family of language models, and where its conventions differ."""

import math
from typing import Any

import torch

from slimgate.core.base.errors import InputError
from slimgate.core.models.libraries import hugging_face
from slimgate.core.runtimes.grids import BLOCK
from slimgate.core.structure.families.decoders import stock_settings
from slimgate.core.structure.layers import weighted_layers

# This maps transformers' name to llama.cpp's.
ARCHITECTURES = {
    "gpt2": "gpt2",
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
}
_LAYERS_OF_LARGEST_GEMMA = 62  # By these, llama.cpp knows the one Gemma 3 that scales its queries otherwise.


def why_unwritable(model: Any) -> str | None:
    """Takes the model of transformers."""
    if (kind := model.config.model_type) not in ARCHITECTURES:
        return f"slimgate writes GGUF files of {', '.join(ARCHITECTURES)}, and this model is a {kind}"
    for name, layer in weighted_layers(model).items():
        if (inputs := layer.weight.shape[1]) % BLOCK:
            return f"llama.cpp rounds weights in blocks of {BLOCK}, and {name} has {inputs} inputs"
    return None


def longest_text(config: Any) -> int:
    """llama.cpp has a sliding window only for Gemma 3. The others are exact as long as a text fits into theirs."""
    slides = config.model_type in ("mistral", "phi3") or "sliding_attention" in getattr(config, "layer_types", ())
    window = getattr(config, "sliding_window", None) if slides and config.model_type != "gemma3_text" else None
    return min(config.max_position_embeddings, window) if window else config.max_position_embeddings


def describe(writer: Any, model: Any) -> dict[str, torch.Tensor]:
    """Writes the model's settings. Gives the tensors that llama.cpp needs beside the weights, by its names."""
    config, sizes = model.config, stock_settings(model)
    writer.add_context_length(longest_text(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(sizes["n_inner"])
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return {}

    writer.add_feed_forward_length(sizes["intermediate_size"])
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(sizes["head_dim"])
    writer.add_value_length(sizes["head_dim"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type == "phi3":
        writer.add_sliding_window(0)
    if config.model_type != "gemma3_text":
        return _describe_rotary(writer, config, config.rope_parameters, model.base_model.rotary_emb.original_inv_freq)

    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    frequencies = torch.empty(sizes["head_dim"] // 2)  # Only their number is read, as Gemma 3 scales them all alike.
    return _describe_rotary(writer, config, config.rope_parameters["full_attention"], frequencies)


def _describe_rotary(
    writer: Any, config: Any, settings: dict[str, Any], frequencies: torch.Tensor
) -> dict[str, torch.Tensor]:
    from gguf import RopeScalingType

    kind, pairs = settings["rope_type"], len(frequencies)
    writer.add_rope_dimension_count(2 * pairs)
    writer.add_rope_freq_base(settings["rope_theta"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(settings["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(settings["original_max_position_embeddings"])
    if (kind, config.model_type) == ("llama3", "llama"):
        usual = settings["rope_theta"] ** -(torch.arange(pairs) / pairs)
        return {"rope_freqs.weight": usual / frequencies}
    if (kind, config.model_type) == ("longrope", "phi3"):
        _, gain = hugging_face.library().modeling_rope_utils.ROPE_INIT_FUNCTIONS[kind](config)
        writer.add_rope_scaling_attn_factors(gain)
        return {f"rope_factors_{x}.weight": torch.tensor(settings[f"{x}_factor"]) for x in ("long", "short")}
    if kind not in ("default", "linear", "yarn"):
        raise InputError(f"llama.cpp has no {kind} scaling of the rotary embedding for a {config.model_type}.")
    return {}


def order_of_rows(config: Any, name: str, rows: int) -> torch.Tensor | None:
    """In a Llama, llama.cpp rotates a head's neighbouring channels together, and transformers its two halves."""
    layer = name.split(".")[-2]
    if ARCHITECTURES[config.model_type] != "llama" or layer not in ("q_proj", "k_proj"):
        return None
    heads = config.num_attention_heads if layer == "q_proj" else config.num_key_value_heads
    return torch.arange(rows).reshape(heads, 2, -1).transpose(1, 2).flatten()


def adapted_vector(config: Any, name: str, vector: torch.Tensor) -> torch.Tensor:
    """Gemma 3 adds one to its norms' weights, and llama.cpp does not read the scale of its queries."""
    if config.model_type != "gemma3_text" or not name.endswith("norm.weight"):
        return vector
    if not name.endswith("q_norm.weight"):
        return vector + 1
    is_largest = config.num_hidden_layers == _LAYERS_OF_LARGEST_GEMMA
    assumed = config.hidden_size // config.num_attention_heads if is_largest else config.head_dim
    return (vector + 1) * math.sqrt(assumed / config.query_pre_attn_scalar)
