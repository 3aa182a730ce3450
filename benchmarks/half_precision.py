"""SmolLM2's fp16 files beside its fp32 one, on the CPU with every result rounded as a GPU would round it."""

from pathlib import Path
from typing import Any

import torch

from benchmarks.common import Setting
from benchmarks.page import Lines
from slimgate.core.feeding.feed import open_reader
from slimgate.core.measure.timer import export_for_timing
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.onnx_runtime import open_session, with_blank_cache
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.tuning import Tuning
from tests.rounding import open_rounding

_TOKENS = 4096


def compare_half(length: int, data: Path) -> Lines:
    setting = Setting(data, "smollm", {"workload.sequence_length": length})
    teacher = setting.teacher
    batches = list(open_reader(setting.reporting, teacher.spec, torch.device("cpu")).batches(_TOKENS // length))

    def rows(session: Any) -> list[torch.Tensor]:
        outputs = (session.run(["logits"], with_blank_cache(session, x.inputs.arrays()))[0] for x in batches)
        return [x.inputs.predicting(torch.from_numpy(logits)) for x, logits in zip(batches, outputs, strict=True)]

    expected = rows(open_session(export_baseline(teacher).onnx, "cpu", 2))
    for tuning in (Tuning(), Tuning(operators="fused")):
        actual = rows(open_rounding(export_for_timing(teacher, PrecisionPlan(name="fp16", tuning=tuning)).onnx))
        scores = teacher.spec.task.score(zip(actual, expected, (x.targets for x in batches), strict=True), [])
        full, half = scores.teacher.perplexity, scores.student.perplexity
        yield (
            "fp16 without a GPU",
            {
                **{"tokens": length, "operators": tuning.operators, "fp32": f"{full:.3f}", "fp16": f"{half:.3f}"},
                **{"change": f"{half / full - 1:+.2%}", "agreement": f"{scores.agreement:.1%}"},
            },
        )
