"""The rotary embedding. Its angles are computed for the very tokens of a call, so no length is too long."""

from typing import Any

import onnx_ir as ir

from slimgate.core.models.libraries.hugging_face import library
from slimgate.core.runtimes.decoder.attention import Tokens
from slimgate.core.runtimes.writer import FLOAT, MICROSOFT, GraphWriter


class Rotary:
    def __init__(self, op: GraphWriter, module: Any, layer_type: str | None, tokens: Tokens, fused: bool) -> None:
        """Gemma 3 has other frequencies for each type of layer."""
        self._op, self._tokens, self._fused = op, tokens, fused
        prefix = f"{layer_type}_" if layer_type else ""
        short, gain = (getattr(module, prefix + name) for name in ("original_inv_freq", "attention_scaling"))
        settings = module.config.rope_parameters[layer_type] if layer_type else module.config.rope_parameters
        self._half = len(short)
        with op.within(f"{prefix}rotary"):
            frequencies = op.weight(f"{prefix}frequencies", short)
            positions = op.Cast(tokens.positions, to=FLOAT)
            if settings["rope_type"] == "longrope":
                limit = settings["original_max_position_embeddings"]
                compute = library().modeling_rope_utils.ROPE_INIT_FUNCTIONS["longrope"]
                long, _ = compute(module.config, seq_len=limit + 1, layer_type=layer_type)
                is_long = op.Greater(op.ReduceMax(positions, keepdims=0), limit - 1.0)
                frequencies = op.Where(is_long, op.weight(f"{prefix}long_frequencies", long), frequencies, dtype=FLOAT)
            angles = op.Mul(op.Reshape(positions, [-1, 1] if fused else [0, 0, 1, 1]), frequencies)
            self._cos, self._sin = (x if gain == 1 else op.Mul(x, gain) for x in (op.Cos(angles), op.Sin(angles)))

    def turn(self, x: ir.Value, heads: int, size: int) -> ir.Value:
        """Applies the rotary embedding to (batch, token, channel).

        Phi-3 may turn only the first channels of each head.
        """
        op, half = self._op, self._half
        if self._fused:
            inputs = x, self._tokens.rows, self._cos, self._sin
            return op.RotaryEmbedding(*inputs, domain=MICROSOFT, num_heads=heads, rotary_embedding_dim=2 * half)
        sizes = [half, half, *filter(None, [size - 2 * half])]
        first, second, *rest = op.Split(op.Reshape(x, [0, 0, heads, size]), sizes, axis=3, outputs=len(sizes))
        turned = [
            op.Sub(op.Mul(first, self._cos), op.Mul(second, self._sin)),
            op.Add(op.Mul(second, self._cos), op.Mul(first, self._sin)),
        ]
        return op.Reshape(op.Concat(*turned, *rest, axis=3), [0, 0, -1])
