"""A language model's file that runs its head on the last token of each text alone."""

import math

import onnx_ir as ir

from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.tuning import Tuning
from slimgate.core.runtimes.writer import GraphWriter

_SCOPE, _END = "last_position", 2**62


def keep_last_logits(graph: ir.Graph) -> None:
    head = (logits := graph.outputs[0]).producer()
    while head and head.op_type != "MatMul":
        head = next(x.producer() for x in head.inputs if x and x.producer())
    assert head is not None and logits.shape is not None
    with (op := GraphWriter("last_")).within(_SCOPE):
        head.replace_input_with(0, op.GatherND(head.inputs[0], _last_places(op, graph), batch_dims=1))
    graph.insert_before(head, op.nodes)
    for constant in op.constants.values():
        graph.register_initializer(constant)
    shape, head.outputs[0].shape = logits.shape, None
    logits.shape = ir.Shape([shape[0], 1, shape[2]])


def _last_places(op: GraphWriter, graph: ir.Graph) -> ir.Value:
    """Among the new tokens, as (batch, 1, 1). onnxruntime-genai pads on the right, so they differ within a batch."""
    ids, mask = graph.inputs[:2]
    new = op.Shape(ids, start=1)
    is_real = op.Slice(mask, op.Neg(new), [_END], [1])
    places = op.Mul(is_real, op.Range(0, op.Squeeze(new), 1))
    return op.Unsqueeze(op.ReduceMax(places, [1]), [2])


def with_all_logits(file: OnnxFile) -> OnnxFile:
    """Gives a copy of the file that has the logits of all positions, for scoring.

    Each position gets the logits that the file gives it when it is the last.
    """
    if not Tuning.of(file).last_logits:
        return file
    graph = (model := ir.load(file.path)).graph
    own = {node.op_type: node for node in graph if str(node.name).startswith(f"/{_SCOPE}/")}
    cut = own["GatherND" if "GatherND" in own else "Slice"]  # The files of afbd41d slice off the last position.
    assert cut.inputs[0] is not None
    cut.outputs[0].replace_all_uses_with(cut.inputs[0])
    graph.remove(cut, safe=True)
    graph.outputs[0].shape = None
    return OnnxFile.written(model, 0 if file.is_split else math.inf)
