"""A runtime from another package. It stamps the files that it exports, and notes what it is asked to do with them."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime

from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.runtime import Runtime


class Unoptimized(Runtime):
    def precisions(self, device):
        return ("fp32",)

    def export(self, exported, plan, calibration):
        model = onnx.load(exported.onnx.path)
        model.doc_string = "stamped"
        return replace(exported, onnx=OnnxFile.of(model))

    def runner(self, model, workload, example):
        session = _open("timed", model, workload.threads)
        return SimpleNamespace(run=lambda: session.run(None, example), synchronize=lambda: None)

    def predictor(self, model, device, threads):
        session = _open("scored", model, threads)
        return lambda arrays: session.run(None, arrays)[0]


def _open(purpose, model, threads):
    with Path("runtime.log").open("a") as notes:
        print(purpose, model.onnx.graph().doc_string or "plain", file=notes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.onnx.path, options, ["CPUExecutionProvider"])
