"""Generate from a language model's ONNX file, with nothing but ONNX Runtime and NumPy."""

import numpy as np
import onnxruntime


def generate_greedily(model: bytes, ids: np.ndarray, mask: np.ndarray, new_tokens: int) -> np.ndarray:
    """Prompts of uneven length are padded on the left."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [tensor.name for tensor in session.get_inputs()]
    cache = [np.zeros((len(ids), past.shape[1], 0, past.shape[3]), np.float32) for past in session.get_inputs()[2:]]
    pieces = [ids]
    for _ in range(new_tokens):
        logits, *cache = session.run(None, dict(zip(names, [pieces[-1], mask, *cache], strict=True)))
        pieces.append(logits[:, -1:].argmax(2))
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
    return np.concatenate(pieces, 1)
