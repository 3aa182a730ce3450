"""A second opinion on a speed-up, which shares no code with slimgate's exporter or timer."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
import timm
import torch

_SESSIONS, _ROUNDS, _BURST = 4, 10, 6
Call = Callable[[], object]


def independent_speedup(teacher_id: str, student: bytes) -> float:
    """Times the student against a teacher that is taken straight from timm."""
    sample = _open(student)
    inputs = _inputs_of(sample)
    classes = sample.run(None, inputs)[0].shape[1]
    model = timm.create_model(teacher_id.removeprefix("timm/"), pretrained=True, num_classes=classes).eval()
    teacher = torch.onnx.export(model, (torch.from_numpy(inputs["images"]),), input_names=["images"], verbose=False)
    return compare(teacher.model_proto.SerializeToString(), student)


def compare(teacher: bytes, student: bytes, sessions: int = _SESSIONS) -> float:
    """Times both in ONNX Runtime, each on images of its own size."""
    return compare_calls(partial(_new_call, teacher), partial(_new_call, student), sessions)


def compare_calls(
    open_slow: Callable[[], Call], open_fast: Callable[[], Call], sessions: int = _SESSIONS, rounds: int = _ROUNDS
) -> float:
    """Each model runs in bursts with warm caches, as it does when it is served alone."""
    ratios = []
    for _ in range(sessions):
        slow, fast = open_slow(), open_fast()
        ratios += [_burst(slow) / _burst(fast) for _ in range(rounds)]
    return statistics.median(ratios)


def _new_call(content: bytes) -> Call:
    session = _open(content)
    return partial(session.run, None, _inputs_of(session))


def _open(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _inputs_of(session: onnxruntime.InferenceSession) -> dict[str, np.ndarray]:
    return {"images": np.random.default_rng(0).standard_normal((1, *session.get_inputs()[0].shape[1:]), np.float32)}


def _burst(call: Call) -> float:
    seconds = []
    for _ in range(_BURST):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
