"""The file of a teacher that is an ONNX graph: its task's wrapper is traced, and the graph goes into that trace."""

import logging

import onnx
from onnx import compose, helper, version_converter

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.base.progress import quiet
from slimgate.core.models.graphs.layers import name_layers
from slimgate.core.models.graphs.module import DOMAIN, GraphModel
from slimgate.core.models.graphs.reading import default_opset
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.tuning import Tuning

_PREFIX, _MICROSOFT = "graph/", "com.microsoft"


def splice(traced: OnnxFile, module: GraphModel, tuning: Tuning) -> OnnxFile:
    inner, outer, roles = module.proto(), traced.graph(), module.facts.roles
    if tuning.operators == "fused":
        inner = _fused(inner)
    elif tuning.operators == "standard" and (own := next((x for x in inner.graph.node if x.domain), None)):
        raise InputError(f"The ONNX file has {own.domain}'s {own.op_type}, and this workload needs standard operators.")
    if default_opset(inner) > default_opset(outer):
        outer = version_converter.convert_version(outer, default_opset(inner))
    inner = compose.add_prefix(inner, _PREFIX, rename_functions=False, inplace=True)

    nodes = list(outer.graph.node)
    (place,) = (number for number, node in enumerate(nodes) if node.domain == DOMAIN)
    # The file may take int32 or doubles. Where a cast changes nothing, the runtime removes it.
    types = [helper.np_dtype_to_tensor_dtype(kind) for kind in module.facts.input_types.values()]
    given = zip(nodes[place].input, roles.inputs.values(), types, strict=True)
    taken = zip(roles.outputs.values(), nodes[place].output, strict=True)
    nodes[place : place + 1] = [
        *(_cast(name, _PREFIX + own, kind) for name, own, kind in given),
        *inner.graph.node,
        *(_cast(_PREFIX + own, name, onnx.TensorProto.FLOAT) for own, name in taken),
    ]
    weights = [*outer.graph.initializer, *inner.graph.initializer]
    graph = helper.make_graph(nodes, "spliced", outer.graph.input, outer.graph.output, weights)
    name_layers(graph)
    version = max(inner.ir_version, outer.ir_version)
    model = helper.make_model(graph, opset_imports=inner.opset_import, functions=inner.functions, ir_version=version)
    return OnnxFile.of(model)


def _cast(source: str, target: str, kind: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], f"{target}/Cast", to=kind)


def _fused(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's optimizer for transformers joins each attention, and each sum with its norm, into one operator."""
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    options = FusionOptions("bert")
    options.enable_embed_layer_norm = False  # It would hide the embedding table, which int8 may round.
    try:
        with quiet(logging.ERROR):
            # With no sizes given, it reads the heads of each layer from the graph.
            fused = optimize_by_fusion(model, "bert", num_heads=0, hidden_size=0, optimization_options=options)
            fused.topological_sort()
        if not any(entry.domain == _MICROSOFT for entry in fused.model.opset_import):
            fused.model.opset_import.append(helper.make_opsetid(_MICROSOFT, 1))
    except Exception as error:  # Its patterns assume much of a graph.
        raise InputError(f"its operators cannot be fused: {first_line(error)}") from error
    return fused.model
