"""A second opinion on a speed-up, which shares no code with slimgate's exporter or timer."""

import io
import statistics
import time

import numpy as np
import onnxruntime
import timm
import torch

_SESSIONS, _ROUNDS, _BURST = 4, 10, 6


def independent_speedup(teacher_id: str, student: bytes) -> float:
    """Each model runs in bursts with warm caches, as it does when it is served alone."""
    teacher = io.BytesIO()
    sample = onnxruntime.InferenceSession(student, providers=["CPUExecutionProvider"])
    inputs = np.random.default_rng(0).standard_normal((1, *sample.get_inputs()[0].shape[1:]), np.float32)
    classes = sample.run(None, {"images": inputs})[0].shape[1]
    del sample  # Its threads would disturb the timing.
    model = timm.create_model(teacher_id.removeprefix("timm/"), pretrained=True, num_classes=classes).eval()
    torch.onnx.export(model, (torch.from_numpy(inputs),), teacher, dynamo=False, input_names=["images"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1

    def burst(session: onnxruntime.InferenceSession) -> float:
        seconds = []
        for _ in range(_BURST):
            start = time.perf_counter()
            session.run(None, {"images": inputs})
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[1:])

    ratios = []
    for _ in range(_SESSIONS):
        slow, fast = (
            onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
            for content in (teacher.getvalue(), student)
        )
        ratios += [burst(slow) / burst(fast) for _ in range(_ROUNDS)]
    return statistics.median(ratios)
