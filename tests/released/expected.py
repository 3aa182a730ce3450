"""The inputs for which the release's logits are stored, and how to compare what it stored."""

import numpy as np


def inputs_for(session):
    """The second text is padded, and a language model's cache is empty."""
    ids = np.array([[0, 4, 6, 8, 10, 15], [0, 5, 7, 12, 1, 1]])
    known = {
        "images": np.sin(np.linspace(-2, 2, 2 * 3 * 32 * 32, dtype=np.float32)).reshape(2, 3, 32, 32),
        "input_ids": ids,
        "attention_mask": (ids != 1).astype(ids.dtype),
        "token_type_ids": np.zeros_like(ids),
    }
    return {
        x.name: known[x.name] if x.name in known else np.zeros((2, x.shape[1], 0, x.shape[3]), np.float32)
        for x in session.get_inputs()
    }


def as_much_as(stored, read):
    """`read` without the keys that `stored` lacks, at any depth. It equals `stored` if nothing was lost."""
    if isinstance(stored, dict) and isinstance(read, dict):
        return {key: as_much_as(stored[key], value) for key, value in read.items() if key in stored}
    if isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        return list(map(as_much_as, stored, read))
    return read
