"""The graphs of a CTC model and of an encoder-decoder. Each call takes one source. See docs/outputs.md."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from slimgate.core.data.batch import IDS
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.grids import Format, nearest
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.rebuilt import parts as sizes
from slimgate.core.runtimes.rebuilt.layers import LayerWriter
from slimgate.core.runtimes.rebuilt.parts import CoarseHead, Parts, decoder_layers
from slimgate.core.runtimes.writer import BOOL, FLOAT, INT64, tensor
from slimgate.core.serving.graphs import CROSS, ENCODER, MAIN, ONE_RANGE, PAST, PRESENT, WHOLE_HEAD
from slimgate.core.serving.whisper import SHORTEST_WINDOW, WINDOW_MARGIN
from slimgate.core.structure.rebuilt.models import CtcEncoder, EncoderDecoder
from slimgate.core.structure.rebuilt.transformer import Attention


def write_graphs(bundle: Bundle, plan: PrecisionPlan, parts: Parts) -> Bundle:
    model: Any = bundle.model
    precisions = {}
    if isinstance(model, CtcEncoder):
        file = OnnxFile.written(_ctc(model, parts))
    else:
        parts = _with_embedding(model, parts)
        encoder = _encoder(model, parts, plan.shortcuts.kept_frames)
        file = OnnxFile.written(_Decoder(model, parts, list(encoder.graph.outputs), plan.shortcuts.shortlist).written())
        file.beside[ENCODER] = OnnxFile.written(encoder, name=ENCODER)
        precisions = {ENCODER: plan.encoder or plan.name, MAIN: plan.name}
    spec = bundle.spec.model_copy(update={"graphs": precisions, "file_shortcuts": plan.shortcuts})
    return Bundle(model, spec, file, plan.name)


def _with_embedding(model: EncoderDecoder, parts: Parts) -> Parts:
    """Beside rounded layers it has 8 bits. One that is also the head is stored once, if that has as many."""
    if not parts.grids:
        return parts
    head = parts.grids.get("head")
    is_shared = head and head.bits == 8 and torch.equal(model.head.weight, model.embedding.weight)
    grid = head if head and is_shared else nearest(model.embedding.weight, Format(8))
    return replace(parts, grids=parts.grids | {"embedding": grid})


def _named(value: ir.Value, name: str, shape: list[int | str]) -> ir.Value:
    value.name, value.shape = name, ir.Shape(shape)
    return value


def _ctc(model: CtcEncoder, parts: Parts) -> ir.Model:
    layers, samples = LayerWriter(model, parts), tensor("input_values", FLOAT, [1, "samples"])
    op, conv = layers.op, model.positions
    x = op.Unsqueeze(samples, [2])
    convolution: Any
    for convolution in model.convolutions:
        x = layers.convolution(convolution, x)
    x = layers.linear(model.projection, layers.norm(model.feature_norm, x))

    assert conv.bias is not None
    weights = op.weight("positions.weight", conv.weight), op.weight("positions.bias", conv.bias)
    pads = [conv.kernel_size[0] // 2, (conv.kernel_size[0] - 1) // 2]
    positions = op.Conv(op.Transpose(x, perm=[0, 2, 1]), *weights, pads=pads, group=conv.groups)
    x = op.Add(x, op.Gelu(op.Transpose(positions, perm=[0, 2, 1])))
    logits = layers.linear(model.symbols, layers.encoder(model.encoder, x)[0])
    return layers.finished(MAIN, [samples], [_named(logits, "logits", [1, "frames", model.symbols.out_features])])


def _embedded(layers: LayerWriter, model: EncoderDecoder, ids: ir.Value) -> ir.Value:
    rows = layers.rows("embedding", model.embedding.weight, ids)
    return rows if model.embedding_scale == 1 else layers.op.Mul(rows, model.embedding_scale)


def _encoder(model: EncoderDecoder, parts: Parts, kept_frames: float) -> ir.Model:
    """It also gives the keys and values of the cross-attentions, which are the same at every step."""
    layers = LayerWriter(model, parts)
    op, convolutions = layers.op, list[Any](model.convolutions)
    if convolutions:
        bins = convolutions[0].linear.in_features // convolutions[0].size
        x = source = tensor("input_features", FLOAT, [1, "frames", bins])
        for convolution in convolutions:
            x = layers.convolution(convolution, x)
    else:
        x = _embedded(layers, model, source := tensor(IDS, INT64, [1, "source_length"]))
    x, buckets = layers.positioned(model.source_positions, x, [0])
    (states, frames), outputs = layers.encoder(model.encoder, x, buckets, kept_frames), []

    for number, attention in enumerate(x for x in model.decoder.attentions() if x.is_cross):
        keys, values, bias = layers.keys_and_values(attention, states, frames)
        heads, size = attention.heads, attention.head_size
        for part, rows in (("key", keys), ("value", values)):
            by_head = op.Transpose(op.Reshape(rows, [0, 0, heads, size]), perm=[0, 2, 1, 3])
            outputs.append(_named(by_head, f"{CROSS}.{number}.{part}", [1, heads, "source_keys", size]))
        if bias:
            outputs.append(_named(bias, f"{CROSS}.{number}.bias", [1, heads, 1, "source_keys"]))

    written = layers.finished(ENCODER, [source], outputs)
    if parts.silences:
        written.metadata_props.update({WINDOW_MARGIN: str(sizes.MARGIN), SHORTEST_WINDOW: str(sizes.SHORTEST_WINDOW)})
    return written


class _Decoder:
    """Its batch holds the beams of one source."""

    def __init__(self, model: EncoderDecoder, parts: Parts, encoder_outputs: list[ir.Value], shortlist: int) -> None:
        self._shortlist = shortlist
        self._model, self._parts, self._layers = model, parts, LayerWriter(model, parts)
        self._cross = {x.name: ir.Value(name=x.name, type=x.type, shape=x.shape) for x in encoder_outputs}
        attentions = model.decoder.attentions()
        self._crossing = [attention for attention in attentions if attention.is_cross]
        self._past = {
            attention: [
                tensor(f"{PAST}.{number}.{part}", FLOAT, ["batch", attention.heads, "past_length", attention.head_size])
                for part in ("key", "value")
            ]
            for number, attention in enumerate(x for x in attentions if not x.is_cross)
        }
        self._present: list[ir.Value] = []
        self._buckets: ir.Value | None = None

    def written(self) -> ir.Model:
        model, layers, ids = self._model, self._layers, tensor(IDS, INT64, ["batch", "length"])
        past = [cache for pair in self._past.values() for cache in pair]
        x, self._buckets = layers.positioned(model.positions, _embedded(layers, model, ids), layers.size(past[0], 2))
        states, inputs = layers.stack(model.decoder, x, self._attend), [ids, *past, *self._cross.values()]

        if coarse := self._parts.coarse_head:
            inputs.append(is_whole := tensor(WHOLE_HEAD, BOOL, [1]))
            whole = layers.op.branch(lambda: [self._whole_head(states)])
            shortlisted = layers.op.branch(lambda: [self._shortlisted_head(coarse, states)])
            logits = layers.op.If(is_whole, then_branch=whole, else_branch=shortlisted, dtype=FLOAT)
        else:
            logits = self._whole_head(states)
        _named(logits, "logits", ["batch", "length", model.head.out_features])
        written = layers.finished("decoder", inputs, [logits, *self._present])
        if coarse or any(self._parts.grids[name].by_row for name in decoder_layers(model) & self._parts.grids.keys()):
            written.metadata_props[ONE_RANGE] = "true"
        return written

    def _attend(self, attention: Attention, x: ir.Value) -> ir.Value:
        layers, op = self._layers, self._layers.op
        query = layers.linear(attention.query, x)
        if attention.is_cross:
            name = f"{CROSS}.{self._crossing.index(attention)}"
            keys, values, bias = (self._cross.get(f"{name}.{part}") for part in ("key", "value", "bias"))
            # As one row of queries, the beams need no copies of the source.
            joined = op.Reshape(query, [1, -1, attention.heads * attention.head_size])
            mixed = layers.attention(attention, joined, keys, values, layers.for_each_query(bias, joined))
            return op.Reshape(mixed, op.Shape(query))

        new, past = [layers.linear(part, x) for part in (attention.key, attention.value)], self._past[attention]
        bias = layers.position_bias(attention, self._buckets)
        mixed, *present = layers.attention(attention, query, *new, bias, *past, unidirectional=1)
        for before, after in zip(past, present, strict=True):
            shape: list[int | str] = ["batch", attention.heads, "total_length", attention.head_size]
            self._present.append(_named(after, str(before.name).replace(PAST, PRESENT), shape))
        return mixed

    def _whole_head(self, states: ir.Value) -> ir.Value:
        return self._layers.linear(self._model.head, states)

    def _shortlisted_head(self, coarse: CoarseHead, states: ir.Value) -> ir.Value:
        """Every token gets a coarse logit, and the best of them an exact one. So no token is ever ruled out."""
        layers, op, head = self._layers, self._layers.op, self._model.head
        reduced = op.MatMul(states, op.weight("coarse_head.reduce", coarse.reduce.T))
        logits = op.Add(
            layers.product(reduced, "coarse_head", coarse.expand, in_one_range=True),
            op.weight("coarse_head.bias", coarse.bias),
        )

        _, best = op.TopK(logits, [min(self._shortlist, head.out_features)], sorted=0, outputs=2)
        best.dtype = INT64
        rows = layers.rows("head", head.weight, op.Flatten(best, axis=2))
        exact = op.MatMul(rows, op.Reshape(states, [-1, head.in_features, 1]))
        exact = op.Reshape(exact, op.Shape(best))
        if head.bias is not None:
            exact = op.Add(exact, op.Gather(op.weight("head.bias", head.bias), best))
        # Coarse logits that are too high would take their chances from the exact ones.
        return op.ScatterElements(op.Min(logits, op.ReduceMean(exact, [2])), best, exact, axis=2)
