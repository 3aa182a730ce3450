"""Write the file of a Llama or of one of its relatives straight from its weights.

An exporter would take minutes for a real one and hold it several times, and knows nothing of a shared cache.
"""

from typing import Any

import onnx_ir as ir
from torch import nn

from slimgate.core.data.batch import IDS, MASK
from slimgate.core.models.onnx_file import IR_VERSION, OPSET
from slimgate.core.runtimes.decoder.attention import Heads, Tokens, attend
from slimgate.core.runtimes.decoder.rotary import Rotary
from slimgate.core.runtimes.writer import FLOAT, INT64, MICROSOFT, GraphWriter, tensor
from slimgate.core.serving.graphs import PAST, PRESENT
from slimgate.core.structure.families.decoders import LIKE_LLAMA
from slimgate.core.structure.layers import is_language_model
from slimgate.core.structure.surgery import Zero

_HEAD_MULTIPLE = 8  # GroupQueryAttention takes no other sizes.
_GELUS = {"gelu": "none", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh"}


def is_written(model: Any) -> bool:
    """Any other goes through an exporter."""
    if not is_language_model(model) or (config := model.model.config).model_type not in LIKE_LLAMA:
        return False
    return _activation(config) in ("silu", "swish", *_GELUS)


def can_cache(model: Any) -> bool:
    return is_written(model) and model.model.base_model.layers[0].self_attn.head_dim % _HEAD_MULTIPLE == 0


def _activation(config: Any) -> str:
    return getattr(config, "hidden_activation", None) or config.hidden_act


def write_decoder(model: Any, operators: str) -> ir.Model:
    graph = _Decoder(model, operators).graph()
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="slimgate")


class _Decoder:
    def __init__(self, model: Any, operators: str) -> None:
        self._op, self._model, self._operators = GraphWriter(), model.model, operators
        self._fuses, self._config = operators in ("fused", "cached"), model.model.config
        self._names = {module: name for name, module in model.named_modules()}
        self._is_gemma = self._config.model_type == "gemma3_text"
        self._inputs = [tensor(IDS, INT64, ["batch", "length"]), tensor(MASK, INT64, ["batch", "total_length"])]
        self._present: list[ir.Value] = []
        self._tokens = Tokens(self._op, *self._inputs)
        self._rotaries: dict[str | None, Rotary] = {}

    def graph(self) -> ir.Graph:
        op, base, head = self._op, self._model.base_model, self._model.get_output_embeddings()
        with op.within(name := self._names[base.embed_tokens]):
            table = op.weight(f"{name}.weight", base.embed_tokens.weight)
            stream = op.Gather(table, self._inputs[0])
            stream = op.Mul(stream, base.embed_tokens.scalar_embed_scale) if self._is_gemma else stream
        pending = None  # The last branch, which a fused norm adds to the stream.
        for number, layer in enumerate(base.layers):
            if not isinstance(layer.self_attn, Zero):
                x, stream = self._enter(layer.input_layernorm, stream, pending)
                pending = self._attention(layer.self_attn, number, x)
                pending = self._norm(layer.post_attention_layernorm, pending) if self._is_gemma else pending
            if not isinstance(layer.mlp, Zero):
                norm = layer.pre_feedforward_layernorm if self._is_gemma else layer.post_attention_layernorm
                x, stream = self._enter(norm, stream, pending)
                pending = self._mlp(layer.mlp, x)
                pending = self._norm(layer.post_feedforward_layernorm, pending) if self._is_gemma else pending
        x, _ = self._enter(base.norm, stream, pending)
        if getattr(head, "weight", None) is base.embed_tokens.weight:
            with op.within(self._names[head]):
                logits = op.MatMul(x, op.Transpose(table))
        else:
            logits = self._linear(head, x)
        logits.name, logits.shape = "logits", ir.Shape(["batch", "length", head.out_features])
        domains = {"": OPSET} | ({MICROSOFT: 1} if self._fuses else {})
        parts: dict[str, Any] = {"nodes": op.nodes, "initializers": op.constants.values(), "opset_imports": domains}
        return ir.Graph(self._inputs, [logits, *self._present], name="decoder", **parts)

    def _enter(self, norm: Any, stream: ir.Value, pending: ir.Value | None) -> tuple[ir.Value, ir.Value]:
        """The input of a branch, and the stream."""
        if pending is not None and self._operators == "fused":  # On a CPU, the joint operator is the slower way.
            with self._op.within(self._names[norm]):
                gain, epsilon = self._gain(norm), self._config.rms_norm_eps
                join = self._op.SkipSimplifiedLayerNormalization
                x, *unread, stream = join(pending, stream, gain, outputs=4, domain=MICROSOFT, epsilon=epsilon)
            for statistic in unread:
                statistic.name = ""
            return x, stream
        stream = stream if pending is None else self._op.Add(stream, pending)
        return self._norm(norm, stream), stream

    def _gain(self, norm: Any) -> ir.Value:
        return self._op.weight(f"{self._names[norm]}.weight", norm.weight.detach() + self._is_gemma)

    def _norm(self, norm: Any, x: ir.Value) -> ir.Value:
        op, epsilon = self._op, self._config.rms_norm_eps
        with op.within(self._names[norm]):
            if self._fuses:
                return op.SimplifiedLayerNormalization(x, self._gain(norm), axis=-1, epsilon=epsilon)
            size = op.Sqrt(op.Add(op.ReduceMean(op.Pow(x, 2.0), [-1]), epsilon))
            return op.Mul(op.Div(x, size), self._gain(norm))

    def _linear(self, layer: Any, x: ir.Value) -> ir.Value:
        if isinstance(layer, nn.Sequential):  # It is factored.
            return self._linear(layer[1], self._linear(layer[0], x))
        with (op := self._op).within(name := self._names[layer]):
            y = op.MatMul(x, op.weight(f"{name}.weight", layer.weight.T))
            return y if layer.bias is None else op.Add(y, op.weight(f"{name}.bias", layer.bias))

    def _mlp(self, mlp: Any, x: ir.Value) -> ir.Value:
        op, kind = self._op, _activation(self._config)
        if hasattr(mlp, "gate_up_proj"):
            gate, up = op.Split(self._linear(mlp.gate_up_proj, x), axis=-1, num_outputs=2, outputs=2)
        else:
            gate, up = self._linear(mlp.gate_proj, x), self._linear(mlp.up_proj, x)
        gate = op.Gelu(gate, approximate=_GELUS[kind]) if kind in _GELUS else op.Mul(gate, op.Sigmoid(gate))
        return self._linear(mlp.down_proj, op.Mul(gate, up))

    def _attention(self, attention: Any, number: int, x: ir.Value) -> ir.Value:
        op, size, shared = self._op, attention.head_dim, attention.num_key_value_groups
        first = next(layer for layer in attention.o_proj.modules() if isinstance(layer, nn.Linear))
        groups = first.in_features // (size * shared)
        if hasattr(attention, "qkv_proj"):
            widths = [groups * shared * size, groups * size, groups * size]
            projected = op.Split(self._linear(attention.qkv_proj, x), widths, axis=2, outputs=3)
        else:
            projected = [self._linear(getattr(attention, f"{part}_proj"), x) for part in "qkv"]
        for place, (part, count) in enumerate({"q": groups * shared, "k": groups}.items()):
            if norm := getattr(attention, f"{part}_norm", None):
                by_head = op.Reshape(projected[place], [0, 0, count, size])
                projected[place] = op.Reshape(self._norm(norm, by_head), [0, 0, -1])
            projected[place] = self._rotary(attention).turn(projected[place], count, size)

        names = [f"{number}.key", f"{number}.value"]
        key, value = (tensor(f"{PAST}.{name}", FLOAT, ["batch", groups, "past_length", size]) for name in names)
        window = getattr(attention, "sliding_window", getattr(self._config, "sliding_window", None))
        heads = Heads(groups, shared, size, attention.scaling, None if self._config.model_type == "llama" else window)
        with op.within(self._names[attention]):
            mixed, *present = attend(op, self._operators, self._tokens, heads, projected, (key, value))
        for name, cache in zip(names, present, strict=True):
            cache.name, cache.shape = f"{PRESENT}.{name}", ir.Shape(["batch", groups, "total_length", size])
        self._inputs += [key, value]
        self._present += present
        return self._linear(attention.o_proj, mixed)

    def _rotary(self, attention: Any) -> Rotary:
        kind = attention.layer_type if self._is_gemma else None
        if kind not in self._rotaries:
            self._rotaries[kind] = Rotary(self._op, self._model.base_model.rotary_emb, kind, self._tokens, self._fuses)
        return self._rotaries[kind]
