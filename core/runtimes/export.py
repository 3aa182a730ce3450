"""Export a model with a dynamic batch and length, and check the result against PyTorch."""

import copy
import functools
import math
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import torch
from cachetools import LRUCache, cached

from slimgate.core.base.errors import Fault, InputError, first_line
from slimgate.core.base.plugins import LLAMA_CPP
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import Exporter, Workload
from slimgate.core.data.batch import Inputs
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.fused_attention import fuse_vision_attention, spell_out_attention
from slimgate.core.models.graphs.module import GraphModel, graph_in
from slimgate.core.models.model_file import GgufFile
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.decoder.graph import is_written, write_decoder
from slimgate.core.runtimes.decoder.last_logits import keep_last_logits, with_all_logits
from slimgate.core.runtimes.exporters import CAPTURED, capture, has_tracer, trace
from slimgate.core.runtimes.gguf.writing import write_gguf
from slimgate.core.runtimes.onnx_runtime import open_session, run_session
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.rebuilt.graphs import write_graphs
from slimgate.core.runtimes.rebuilt.parts import Parts
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.runtimes.skip_norms import fuse_skip_norms
from slimgate.core.runtimes.spliced import splice
from slimgate.core.runtimes.tuning import USUAL, Tuning
from slimgate.core.serving.graphs import MAIN
from slimgate.core.structure.form import FileShortcuts
from slimgate.core.structure.layers import Rebuilt
from slimgate.core.structure.sub_pixel import with_transposed_layers

DRAFT: Exporter = "torchscript"  # A run times dozens of files, and torch.export takes twenty times as long for each.
_TOLERANCE = 1e-3
_QUERY_TOLERANCE = 3e-2  # A query of DETR that wavers between two objects magnifies rounding hundreds of times.
GGUF_TOLERANCE = 3e-2  # llama.cpp attends in fp16, and rounds the inputs of a matrix in bf16 to that.
_LARGEST_WRITTEN = 2**27  # Writing or reading a file in one piece takes five times its size in memory.


def export_onnx(bundle: Bundle, tuning: Tuning = USUAL, exporter: Exporter = DRAFT) -> Bundle:
    """The bundle with its fp32 ONNX file, with BatchNorm folded into the convolutions."""
    if isinstance(bundle.model, Rebuilt):
        return write_graphs(bundle, PrecisionPlan(name="fp32"), Parts())
    if is_written(bundle.model):
        file = _finished(write_decoder(bundle.model, tuning.operators), tuning, _LARGEST_WRITTEN)
        return Bundle(bundle.model, bundle.spec, file)
    if graph := graph_in(bundle.model):
        return _export_graph(bundle, graph, tuning)
    if exporter == DRAFT or not has_tracer():
        return _export(bundle, tuning, captured=not has_tracer())
    try:
        exported = _export(bundle, tuning, captured=True)
        # torch.export takes every dynamic size for 2 or more.
        check_parity(exported, bundle.example(1, ragged=True))
        check_parity(exported, bundle.example(3, ragged=True))
        if getattr(bundle.spec.preprocessing, "size_varies", False):  # It may have followed a branch for one size.
            check_parity(exported, bundle.example(1))
        return exported
    except Exception as error:  # The model's own code may raise anything.
        log.warning("torch.export cannot follow this model, so TorchScript writes its file: %s", first_line(error))
        return _export(bundle, tuning, captured=False)


def _export_graph(bundle: Bundle, graph: GraphModel, tuning: Tuning) -> Bundle:
    if not has_tracer():
        raise InputError("A teacher in ONNX needs PyTorch's TorchScript exporter, which this release of it lacks.")
    wrapper = _export(bundle, USUAL, captured=False).onnx
    assert wrapper is not None
    file = splice(wrapper, graph, tuning)
    return Bundle(bundle.model, bundle.spec, file if tuning == USUAL else _finished(ir.load(file.path), tuning))


def _export(bundle: Bundle, tuning: Tuning, captured: bool) -> Bundle:
    # A copy that shares the weights.
    model = copy.deepcopy(bundle.model, {id(parameter): parameter for parameter in bundle.model.parameters()})
    fuses = bundle.structure.has_heads and bundle.structure.fuses
    model, inputs = bundle.spec.task.traced(model, bundle.example(2, ragged=True), fuses)
    (spell_out_attention if tuning.operators == "standard" else fuse_vision_attention)(model)
    file = (capture if captured else trace)(model.eval(), inputs, bundle.spec.task.axes(inputs))
    return Bundle(bundle.model, bundle.spec, file if tuning == USUAL else _tuned(file, tuning))


def for_users(exported: Bundle) -> Bundle:
    """Packed weights are small, and stay apart only for a model that needs that in fp32."""
    is_packed = exported.precision not in ("fp32", "bf16", "fp16")
    return exported if is_packed or not exported.onnx else replace(exported, onnx=exported.onnx.joined())


def exporter_of(file: OnnxFile) -> Exporter:
    return "auto" if file.graph().graph.name == CAPTURED else DRAFT


def _tuned(file: OnnxFile, tuning: Tuning) -> OnnxFile:
    graph = file.graph()
    if tuning.operators == "fused":
        fuse_skip_norms(graph := onnx.shape_inference.infer_shapes(graph))
    ir.external_data.set_base_dir((model := ir.from_proto(graph)).graph, file.path.parent)
    return _finished(model, tuning)


def _finished(model: ir.Model, tuning: Tuning, largest: float = math.inf) -> OnnxFile:
    if tuning.last_logits:
        keep_last_logits(model.graph)
    if tuning != USUAL:
        tuning.write(model)
    return OnnxFile.written(model, largest)


def export_baseline(
    teacher: Bundle, runtime: str = "onnxruntime", tuning: Tuning = USUAL, exporter: Exporter = DRAFT
) -> Bundle:
    """Exports the teacher in fp32, as the runtime would ship it.

    Most stages need the teacher's file, and in one process they share it.
    """
    if runtime == LLAMA_CPP:
        return Bundle(teacher.model, teacher.spec, gguf=_baseline_gguf(teacher))
    file = _baseline_file(teacher, runtime, tuning, exporter)
    graphs = dict.fromkeys(file.by_graph, "fp32") if file and file.beside else {}
    return Bundle(
        teacher.model, teacher.spec.model_copy(update={"graphs": graphs, "file_shortcuts": FileShortcuts()}), file
    )


@cached(LRUCache(2), key=lambda teacher, *settings: (teacher.digest, *settings))
def _baseline_file(teacher: Bundle, runtime: str, tuning: Tuning, exporter: Exporter) -> OnnxFile | None:
    plan = PrecisionPlan(name="fp32", tuning=tuning)
    if teacher.spec.architecture.sub_pixel:
        teacher = replace(teacher, model=with_transposed_layers(teacher.model))
    return find_runtime(runtime).export(export_onnx(teacher, tuning, exporter), plan, []).onnx


@cached(LRUCache(1), key=lambda teacher: teacher.digest)
def _baseline_gguf(teacher: Bundle) -> GgufFile | None:
    return write_gguf(teacher, "fp32", {}).gguf


def checked_in(workload: Workload) -> str:
    """The runtime in which a teacher's file is checked. ONNX Runtime stands in for all that need an ONNX file."""
    return LLAMA_CPP if workload.runtime == LLAMA_CPP else "onnxruntime"


def check_parity(exported: Bundle, inputs: Inputs) -> None:
    inputs = inputs.to("cpu")
    with torch.no_grad():
        expected = inputs.real(exported.model(*inputs))
    logits = _outputs_of_file(exported, inputs)
    actual = exported.spec.task.in_order_of(inputs.real(torch.from_numpy(logits)).reshape(expected.shape), expected)
    errors = (actual - expected).abs().amax(1) / expected.abs().max().clamp_min(1)
    # Where two tokens tie, rounding decides which of them merges, and one sample may differ.
    error = errors.median() if exported.spec.form.tokens else errors.max()
    kind, tolerance = ("GGUF", GGUF_TOLERANCE) if exported.gguf else ("ONNX", _TOLERANCE)
    if exported.structure.query_decoder:
        tolerance = _QUERY_TOLERANCE
    if not error <= tolerance:
        raise Fault(f"The {kind} file differs from PyTorch by {error:.2g} of the largest logit.")


def _outputs_of_file(exported: Bundle, inputs: Inputs) -> np.ndarray:
    if exported.gguf:
        return find_runtime(LLAMA_CPP).predictor(exported, "cpu", 1)(inputs.arrays())
    assert exported.onnx is not None
    files = exported.onnx.by_graph | {MAIN: with_all_logits(exported.onnx)}
    runs = {name: functools.partial(run_session, open_session(file, "cpu", 1)) for name, file in files.items()}
    return exported.spec.task.replay(runs, inputs)
