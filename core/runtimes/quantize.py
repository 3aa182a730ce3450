"""Convert an fp32 ONNX file to the precision that ships."""

import platform
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_dynamic, quantize_static
from pydantic import Field
from torch import nn

from slimgate.core.base.hardware import cpu_features
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.journal import Shortcut
from slimgate.core.base.plugins import LLAMA_CPP
from slimgate.core.base.progress import quiet
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import WEIGHTS_ONLY, Precision, Workload
from slimgate.core.data.batch import Inputs
from slimgate.core.feeding.effort import work_by_layer
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.graphs.layers import CONVOLUTIONS, PRODUCTS
from slimgate.core.models.onnx_file import OnnxFile, drop_value_info
from slimgate.core.runtimes import float_parts
from slimgate.core.runtimes.decoder.graph import can_cache
from slimgate.core.runtimes.gguf.formats import FORMATS
from slimgate.core.runtimes.grids import Format, Grid, nearest
from slimgate.core.runtimes.half import to_half
from slimgate.core.runtimes.packed import pack_weights
from slimgate.core.runtimes.scopes import scope_of, scopes
from slimgate.core.runtimes.tables import round_tables
from slimgate.core.runtimes.tuning import USUAL, Tuning
from slimgate.core.structure.form import FileShortcuts
from slimgate.core.structure.layers import Weighted, tied_layers, weighted_layers

_ONNX_FORMATS = {"8 bits": Format(8), "4 bits": Format(4), "4 bits in blocks of 64": Format(4, block=64)}
_USUAL_NARROW = ("4 bits", "IQ4_NL")
_WEIGHTED_OPERATIONS = ("Conv", "Gemm", "MatMul")
# Its explicit quantization takes signed values around zero, biases in float, and a pair of nodes on each weight.
_FOR_TENSORRT = {"ActivationSymmetric": True, "AddQDQPairToWeight": True, "QuantizeBias": False}


def weight_levels() -> int:
    """The largest int8 weight. Without VNNI, x86 kernels overflow on eight full bits."""
    overflows = platform.machine() in ("x86_64", "AMD64") and not cpu_features() & {"avx512_vnni", "avx_vnni"}
    return 64 if overflows else 127


class PrecisionPlan(Record):
    name: Precision
    runtime: str = "onnxruntime"  # The one that converts the file, and that it was measured in.
    float_layers: list[str] = []  # Modules that stay in fp32 because rounding them costs too much.
    wide_layers: list[str] = []  # These keep 8 bits in w4.
    # The format of each of the other layers, unless that is the runtime's usual one in 4 bits.
    formats: dict[str, str] = Field(default={}, exclude_if=lambda formats: not formats)
    half: bool = False  # Whether all but the packed weights is in fp16, as on CUDA.
    by_token: bool = False  # Whether int8 gives each token a scale of its own, as for a language model.
    for_tensorrt: bool = False
    rounds_tables: bool = False  # Whether int8 also holds an encoder's large embedding tables.
    static: bool = False  # Fixed ranges for a transformer's activations too, as training for int8 needs.
    levels: int = Field(default_factory=weight_levels)  # Of the machine that chose the plan, which is to serve.
    alone: Shortcut | None = None  # What the unpruned teacher measured in this precision.
    is_enough: bool = False  # Nothing is pruned, as that meets the target, or as the time budget allows no more.
    reserve: "PrecisionPlan | None" = None  # Only the stored plans of afbd41d have such a second choice.
    tuning: Tuning = USUAL
    baseline: Tuning = USUAL  # That of the teacher in fp32, which is chosen with the same care.
    # Of an encoder-decoder, whose `name` is the decoder's precision: that of its encoder, if it differs,
    encoder: Precision | None = Field(default=None, exclude_if=lambda encoder: encoder is None)
    # and the work that its files leave out.
    shortcuts: FileShortcuts = Field(default=FileShortcuts(), exclude_if=lambda shortcuts: not shortcuts)

    @classmethod
    def full(cls, workload: Workload, teacher: Bundle) -> "PrecisionPlan":
        """Makes the plan for fp32, with nothing measured."""
        first = Tuning.first(workload, can_cache(teacher.model))
        return cls(name="fp32", runtime=workload.runtime, for_tensorrt=workload.tensorrt, tuning=first, baseline=first)

    @property
    def is_exact(self) -> bool:
        """Whether a file of it computes just what its model does."""
        return self.name == "fp32" and not (self.encoder or self.shortcuts)

    @property
    def packs(self) -> bool:
        return self.name in WEIGHTS_ONLY or self.by_token

    @property
    def block_formats(self) -> Mapping[str, Format]:
        """Gives the formats that a layer can have in w4, by their names and from the widest."""
        return FORMATS if self.runtime == LLAMA_CPP else _ONNX_FORMATS

    def with_formats(self, by_layer: Mapping[str, str]) -> "PrecisionPlan":
        wide = sorted(layer for layer, name in by_layer.items() if self.block_formats[name].bits == 8)
        others = {layer: by_layer[layer] for layer in sorted(by_layer.keys() - {*wide})}
        unusual = {layer: name for layer, name in others.items() if name not in _USUAL_NARROW}
        return self.model_copy(update={"wide_layers": wide, "formats": unusual})

    def format_of(self, layer: str) -> Format:
        """Gives a layer's format in a plan that packs its weights."""
        formats = self.block_formats
        if self.by_token:
            return Format(8, self.levels)
        # The halves of a factored layer are numbered within it.
        if self.name != "w4" or {layer, layer.rpartition(".")[0]} & {*self.wide_layers}:
            return next(iter(formats.values()))
        return formats[self.formats.get(layer) or next(name for name in _USUAL_NARROW if name in formats)]

    @property
    def digest(self) -> str:
        """Leaves out what was measured, so that runs with the same choice share the later stages."""
        return hash_parts([self.model_dump_json(exclude={"alone"})])

    @property
    def file_settings(self) -> str:
        """All that decides the file of a model, without what was found out about that file."""
        return self.model_dump_json(exclude={"alone", "is_enough"})

    def is_like(self, other: "PrecisionPlan") -> bool:
        """Whether both give the same file of the same model."""
        return self.file_settings == other.file_settings

    @property
    def lacks_dynamic_int8(self) -> bool:
        return self.for_tensorrt or self.runtime == "openvino"


def convert(exported: Bundle, plan: PrecisionPlan, calibration: Iterable[Inputs]) -> Bundle:
    """`calibration` is read only for static int8."""
    if plan.name in ("fp32", "bf16"):  # A runtime that has bf16 rounds the file as it loads it.
        return replace(exported, precision=plan.name)
    if plan.packs:
        return packed(exported, plan, nearest_grids(exported, plan))
    return _converted(exported, plan, calibration)


def layers_to_round(bundle: Bundle, plan: PrecisionPlan) -> dict[str, Weighted]:
    """Finds the layers whose weights can be prepared for int8 one by one."""
    work, whole = work_by_layer(bundle), bundle.structure.int8 == "static"
    names = work.keys() - {*plan.float_layers, *tied_layers(bundle.model)}
    return {
        name: layer
        for name, layer in weighted_layers(bundle.model).items()
        # Of a transformer, only the layers that work on tokens are quantized.
        if name in names and (whole or (isinstance(layer, nn.Linear) and work[name]["written"] > layer.out_features))
    }


def formats_of(bundle: Bundle, plan: PrecisionPlan) -> dict[str, Format]:
    return {name: plan.format_of(name) for name in weighted_layers(bundle.model) if name not in plan.float_layers}


def nearest_grids(bundle: Bundle, plan: PrecisionPlan) -> dict[str, Grid]:
    layers = weighted_layers(bundle.model)
    grids = {name: nearest(layers[name].weight, form) for name, form in formats_of(bundle, plan).items()}
    return grids | vocabulary_grids(bundle, plan, grids)


def vocabulary_grids(bundle: Bundle, plan: PrecisionPlan, grids: dict[str, Grid]) -> dict[str, Grid]:
    """The embedding keeps 8 bits, as a lookup costs no time. It shares the grid of a tied head that has as many."""
    model: Any = bundle.model
    names = {module: name for name, module in model.named_modules()}
    embedding, head = names[model.embedding], grids.get(names[model.head])
    if model.embedding.weight is model.head.weight and (head is None or head.bits == 8):
        return {embedding: head} if head else {}
    form = Format(8, 127) if plan.by_token else next(iter(plan.block_formats.values()))
    return {embedding: nearest(model.embedding.weight, form)}


def packed(exported: Bundle, plan: PrecisionPlan, grids: dict[str, Grid]) -> Bundle:
    result = replace(exported, onnx=pack_weights(exported, grids, plan.by_token), precision=plan.name)
    return replace(_converted(result, PrecisionPlan(name="fp16"), []), precision=plan.name) if plan.half else result


def _converted(exported: Bundle, plan: PrecisionPlan, calibration: Iterable[Inputs]) -> Bundle:
    assert exported.onnx is not None
    model = exported.onnx.graph()
    spared = scopes(exported, plan.float_layers)
    layers = (node for node in model.graph.node if node.op_type in (*CONVOLUTIONS, *PRODUCTS))
    excluded = [node.name for node in layers if scope_of(node.name) in spared]
    with quiet():
        if plan.name == "fp16":
            model = onnx.shape_inference.infer_shapes(model)  # The large weights are left out, as it cannot take them.
        onnx.load_external_data_for_model(model, str(exported.onnx.path.parent))
        if plan.name == "fp16":
            content = OnnxFile.of(to_half(model, excluded))
        else:
            whole = exported.structure.int8 == "static"
            has_any_units = bool(exported.spec.spread) or exported.spec.task.has_exact_outputs
            content = _quantize(model, plan, excluded, calibration, whole, has_any_units)
    return replace(exported, onnx=content, precision=plan.name)


def _quantize(
    model: onnx.ModelProto,
    plan: PrecisionPlan,
    excluded: list[str],
    calibration: Iterable[Inputs],
    whole: bool,
    has_any_units: bool,
) -> OnnxFile:
    """The whole graph, or only the products with weights. Outputs that may be in any units are never rounded."""
    _inline_shared_weights(model)
    # ONNX Runtime 1.30 transposes a Gemm's weight, and then fails on the shape that the exporter has noted for it.
    drop_value_info(model.graph, {tensor.name for tensor in model.graph.initializer})
    if plan.rounds_tables:
        round_tables(model.graph)
    ending: set[str] = set()
    if whole and not plan.for_tensorrt:
        float_parts.store_constants_as_weights(model)
        ending = float_parts.mark_ending(model) if has_any_units else set()
        excluded = [*excluded, *sorted(float_parts.shield(model, excluded))]
    source, target = OnnxFile.of(model), OnnxFile()
    kinds, for_tensorrt = list(_WEIGHTED_OPERATIONS) if whole else ["MatMul"], plan.for_tensorrt
    if for_tensorrt:  # Attention's own products stay in float, where TensorRT fuses them.
        weights = {tensor.name for tensor in model.graph.initializer}
        excluded = excluded + [x.name for x in model.graph.node if x.op_type == "MatMul" and x.input[1] not in weights]
    shared = {
        "per_channel": True,
        "reduce_range": plan.levels < 127,
        "weight_type": QuantType.QInt8,
        "nodes_to_exclude": excluded,
        "use_external_data_format": source.is_split,
    }
    if not (whole or plan.static or plan.lacks_dynamic_int8):
        # The fused attention of a teacher in ONNX holds weights too, and hides the type of its result.
        options = {
            "op_types_to_quantize": [*kinds, "Attention"],
            "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT},
        }
        quantize_dynamic(source.path, target.path, **options, **shared)
        return target.tidied()
    static = partial(quantize_static, source.path, target.path, _Calibration(calibration), QuantFormat.QDQ, **shared)
    if whole and not for_tensorrt:
        on_tokens = {node.name for node in float_parts.on_tokens(model) if node.op_type not in kinds}
        static(
            activation_type=QuantType.QUInt8,
            nodes_to_exclude=[*excluded, *on_tokens, *ending],
            extra_options=_inputs_only(["MatMul"]) if on_tokens else {},
        )
        return float_parts.without_needless_rounding(target, model, on_tokens, ending)
    static(
        activation_type=QuantType.QInt8 if for_tensorrt else QuantType.QUInt8,
        op_types_to_quantize=kinds,
        extra_options=_inputs_only(kinds) | (_FOR_TENSORRT if for_tensorrt else {}),
    )
    in_float = {node.name for node in model.graph.node if node.op_type not in kinds}
    return float_parts.without_needless_rounding(target, model, in_float, ending)


def _inputs_only(kinds: list[str]) -> dict[str, Any]:
    return {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": kinds}


class _Calibration(CalibrationDataReader):
    def __init__(self, batches: Iterable[Inputs]) -> None:
        self._samples = (sample.arrays() for batch in batches for sample in batch.each())

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._samples, None)


def _inline_shared_weights(model: onnx.ModelProto) -> None:
    """The exporter stores equal tensors once, behind nodes that the quantizer takes for activations."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type in ("Identity", "Transpose")]:
        if node.input[0] not in weights or node.attribute:
            continue
        twin, array = model.graph.initializer.add(), onnx.numpy_helper.to_array(weights[node.input[0]])
        twin.CopyFrom(onnx.numpy_helper.from_array(array.T if node.op_type == "Transpose" else array))
        twin.name = node.output[0]
        model.graph.node.remove(node)
