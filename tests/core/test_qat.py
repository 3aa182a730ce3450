import onnx
import onnxruntime
import pytest
import torch

from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.config.options import QatConfig, SparsityConfig
from slimgate.core.config.recipe import QuantizeConfig
from slimgate.core.measure.evaluation import Judge, open_predictor
from slimgate.core.precision.shipping import ship
from slimgate.core.run import option_stages
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan, convert
from slimgate.core.toolbox.qat import simulate_int8
from slimgate.core.toolbox.sparsity import sparsify
from tests.support import make_feed, make_teacher
from tests.texts import text_teacher, write_reviews

PLAN, QUANTIZE = PrecisionPlan(name="int8", static=True), QuantizeConfig(samples=16)


def kernels(shipped, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    onnxruntime.InferenceSession(shipped.onnx.path, options, ["CPUExecutionProvider"])
    return {node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node}


# A CNN's file also rounds its shortcuts, sums and logits, which the simulation leaves out.
@pytest.mark.parametrize(
    ("kind", "kernel", "left"),
    [("vit", "MatMulIntegerToFloat", 0.3), ("bert", "MatMulIntegerToFloat", 0.3), ("basic", "QLinearConv", 0.9)],
)
def test_the_simulation_gives_what_the_file_does_on_integer_kernels(kind, kernel, left, images, tmp_path):
    teacher = text_teacher(tmp_path, kind) if kind == "bert" else make_teacher(kind)
    feed = make_feed(teacher, write_reviews(tmp_path / "reviews.csv") if kind == "bert" else images)
    calibration, inputs = list(feed.inputs("calibration", 16)), feed.batch("check", 0, 32).inputs
    shipped, model = convert(export_onnx(teacher), PLAN, calibration), teacher.working_copy(torch.device("cpu"))
    simulate_int8(model, PLAN, calibration, teacher.structure.int8 == "static")
    real = open_predictor(shipped, "onnxruntime", "cpu")(inputs)
    assert (model(*inputs) - real).norm() < left * (teacher.model(*inputs) - real).norm()

    operations = {node.op_type for node in shipped.onnx.graph().graph.node}
    assert {"QuantizeLinear", "DequantizeLinear"} <= operations and "DynamicQuantizeLinear" not in operations
    used = kernels(shipped, tmp_path)
    assert kernel in used and not used & {"Conv" if kind == "basic" else "MatMul"}


def test_training_improves_the_real_file_and_keeps_the_zeros(images):
    teacher = make_teacher("vit")
    feed, student = make_feed(teacher, images), sparsify(teacher, teacher, SparsityConfig(zeros=0.3))
    config = FinetuneConfig(batch_size=8, label_loss=0)
    trained, history = option_stages.train_quantized(
        teacher, student, feed.data, config, QatConfig(steps=20), PLAN, QUANTIZE
    )
    before, after = (
        Judge(teacher, feed).score_file(ship(x, PLAN, feed, QUANTIZE), "onnxruntime", "cpu").kl
        for x in (student, trained)
    )
    assert after == pytest.approx(history.summary["holdout_kl"]) and after < 0.9 * before
    old, new = (x.model.get_parameter("blocks.0.mlp.fc1.weight") for x in (student, trained))
    assert (new[old == 0] == 0).all()
