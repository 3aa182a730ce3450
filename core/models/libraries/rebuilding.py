"""Move the weights of transformers' speech models and encoder-decoders into slimgate's own layers."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.structure.layers import Rebuilt
from slimgate.core.structure.rebuilt.models import CtcEncoder, EncoderDecoder, Positions
from slimgate.core.structure.rebuilt.transformer import Attention, FrameConv, Mlp, Residual, Stack

SEPARATE_HEAD = "has_separate_head"  # In the architecture, if the head's weights are not those of the embedding.
_ACTIVATIONS = {
    **{name: name for name in ("relu", "gelu", "silu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}


def rebuild(model: Any) -> Rebuilt:
    """The result takes over the library's tensors."""
    return _REBUILDERS[model.config.model_type](model)


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise InputError(f"The model's activation is {name}, and slimgate knows {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def _attention(attention: Any, is_cross: bool = False) -> Attention:
    projections = [attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj]
    return Attention(projections, attention.head_dim, attention.head_dim**-0.5, is_cross)


def _head(model: Any) -> nn.Linear:
    head = model.get_output_embeddings()
    if getattr(model.config, SEPARATE_HEAD, False):
        head.weight = nn.Parameter(head.weight.detach().clone())
    return head


def _bart_layers(stack: Any, activation: str, norms_first: bool) -> list[Residual]:
    """Whisper and Marian have BART's layers."""
    layers = []
    for layer in stack.layers:
        layers.append(Residual(_attention(layer.self_attn), layer.self_attn_layer_norm, norms_first))
        if hasattr(layer, "encoder_attn"):
            layers.append(Residual(_attention(layer.encoder_attn, True), layer.encoder_attn_layer_norm, norms_first))
        layers.append(Residual(Mlp(layer.fc1, layer.fc2, _activation(activation)), layer.final_layer_norm, norms_first))
    return layers


def _whisper(model: Any) -> EncoderDecoder:
    def side(stack: Any) -> tuple[Positions, Stack]:
        layers = _bart_layers(stack, model.config.activation_function, norms_first=True)
        return Positions(stack.embed_positions.weight), Stack(layers, None, stack.layer_norm)

    encoder, decoder = model.model.encoder, model.model.decoder
    convolutions = [FrameConv(encoder.conv1), FrameConv(encoder.conv2)]
    return EncoderDecoder(decoder.embed_tokens, side(encoder), side(decoder), _head(model), convolutions=convolutions)


def _bart(model: Any) -> EncoderDecoder:
    config = model.config
    if not getattr(config, "share_encoder_decoder_embeddings", True):
        raise InputError(
            "This model has one vocabulary for its sources and another for its texts, which is unsupported."
        )

    def side(stack: Any) -> tuple[Positions, Stack]:
        layers = _bart_layers(stack, config.activation_function, norms_first=False)
        table = stack.embed_positions.weight[getattr(stack.embed_positions, "offset", 0) :]
        return Positions(table), Stack(layers, getattr(stack, "layernorm_embedding", None), None)

    head, embedding = _head(model), nn.Embedding(config.vocab_size, config.d_model, device="meta")
    head.bias, embedding.weight = nn.Parameter(model.final_logits_bias[0]), model.model.decoder.embed_tokens.weight
    scale = math.sqrt(config.d_model) if config.scale_embedding else 1.0
    return EncoderDecoder(embedding, side(model.model.encoder), side(model.model.decoder), head, scale)


def _t5(model: Any) -> EncoderDecoder:
    config = model.config

    def norm(original: Any, factor: float = 1.0) -> nn.RMSNorm:
        plain = nn.RMSNorm(config.d_model, config.layer_norm_epsilon, device="meta")
        plain.weight = nn.Parameter(factor * original.weight.detach())
        return plain

    def attention(original: Any, is_cross: bool) -> Attention:
        return Attention([original.q, original.k, original.v, original.o], config.d_kv, 1.0, is_cross)

    def mlp(dense: Any) -> Mlp:
        activation = _activation(config.dense_act_fn)
        if config.is_gated_act:
            return Mlp(dense.wi_0, dense.wo, activation, dense.wi_1)
        return Mlp(dense.wi, dense.wo, activation)

    def side(stack: Any, last_factor: float) -> tuple[Positions, Stack]:
        first, layers = stack.block[0].layer[0].SelfAttention, []
        for block in stack.block:
            own, *crossing, last = block.layer
            branch = attention(own.SelfAttention, is_cross=False)
            # All layers share the first one's bias. Each gets a copy, as each may lose other heads.
            branch.position_bias = copy.deepcopy(first.relative_attention_bias.weight)
            layers.append(Residual(branch, norm(own.layer_norm), True))
            layers += [Residual(attention(x.EncDecAttention, True), norm(x.layer_norm), True) for x in crossing]
            layers.append(Residual(mlp(last.DenseReluDense), norm(last.layer_norm), True))
        reach, count = config.relative_attention_max_distance, config.relative_attention_num_buckets
        buckets = first._relative_position_bucket(torch.arange(-reach, reach + 1), not first.is_decoder, count, reach)
        return Positions(buckets=buckets), Stack(layers, None, norm(stack.final_layer_norm, last_factor))

    factor = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0
    return EncoderDecoder(model.shared, side(model.encoder, 1.0), side(model.decoder, factor), _head(model))


def _wav2vec2(model: Any) -> CtcEncoder:
    config, base = model.config, model.base_model
    for option in ("add_adapter", "adapter_attn_dim", "conv_pos_batch_norm"):
        if getattr(config, option, None):
            raise InputError(f"This model has {option}, which is unsupported.")
    if config.feat_extract_activation != "gelu":
        raise InputError(f"This model's convolutions end in {config.feat_extract_activation}, and not in gelu.")

    convolutions = [FrameConv(x.conv, _frame_norm(x)) for x in base.feature_extractor.conv_layers]
    projection = getattr(base.feature_projection, "layer_norm", nn.Identity()), base.feature_projection.projection

    # The library's layer computes its weight from a direction and a length.
    normed = base.encoder.pos_conv_embed.conv
    positions = nn.Conv1d(
        config.hidden_size, config.hidden_size, normed.kernel_size, 1, normed.padding, 1, normed.groups, device="meta"
    )
    positions.weight, positions.bias = nn.Parameter(normed.weight.detach()), normed.bias

    norms_first, layers = config.do_stable_layer_norm, []
    for layer in base.encoder.layers:
        dense = layer.feed_forward
        mlp = Mlp(dense.intermediate_dense, dense.output_dense, _activation(config.hidden_act))
        layers.append(Residual(_attention(layer.attention), layer.layer_norm, norms_first))
        layers.append(Residual(mlp, layer.final_layer_norm, norms_first))
    norms = (None, base.encoder.layer_norm) if norms_first else (base.encoder.layer_norm, None)
    return CtcEncoder(convolutions, projection, positions, Stack(layers, *norms), model.lm_head)


def _frame_norm(layer: Any) -> nn.Module | None:
    norm = getattr(layer, "layer_norm", None)
    if not isinstance(norm, nn.GroupNorm):
        return norm
    by_channel = nn.InstanceNorm1d(norm.num_channels, norm.eps, affine=True, device="meta")
    by_channel.weight, by_channel.bias = norm.weight, norm.bias
    return by_channel


_REBUILDERS: dict[str, Callable[[Any], Rebuilt]] = {
    "whisper": _whisper,
    "bart": _bart,
    "marian": _bart,
    "t5": _t5,
    "mt5": _t5,
    "wav2vec2": _wav2vec2,
    "hubert": _wav2vec2,
}
