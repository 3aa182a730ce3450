"""The inputs for which a release's outputs are stored, and how to compare what it stored."""

import json

import numpy as np
import pytest

from tests.released.archive import bundle_folder

# The options of `slimgate evaluate` for each bundle. The paths are those of its release's project.
BUNDLES = {
    "c0ee856": {
        "colours": ["--data", "colours"],
        "reviews": ["--data", "reviews.csv"],
        "prose": ["--data", "prose.txt"],
    },
    "afbd41d": {
        "photos": ["--data", "photos"],
        "vectors": ["--data", "pairs.csv"],
        "prompts": ["--data", "pairs.csv"],
        "tags": ["--data", "tags.conll"],
        "answers": ["--data", "questions.jsonl"],
        "stories": ["--data", "stories.txt"],
        "prices": ["--data", "pricing:samples", "--set", "model.task=pricing:Pricing"],
    },
}


def recorded(release, name):
    """What the release itself got from this bundle: its outputs, tensors, scores and served answers."""
    return json.loads(bundle_folder(release, name).with_suffix(".json").read_text())


def tensors_of(session):
    return [[x.name, x.type, x.shape] for x in (*session.get_inputs(), *session.get_outputs())]


def outputs_of(session):
    """By name, and without a language model's cache."""
    names = [x.name for x in session.get_outputs() if not x.name.startswith("present.")]
    return dict(zip(names, session.run(names, inputs_for(session)), strict=True))


def inputs_for(session):
    """The second text is padded, and a language model's cache is empty."""
    ids = np.array([[0, 4, 6, 8, 10, 15], [0, 5, 7, 12, 1, 1]])
    known = {
        "images": np.sin(np.linspace(-2, 2, 2 * 3 * 32 * 32, dtype=np.float32)).reshape(2, 3, 32, 32),
        "input_ids": ids,
        "attention_mask": (ids != 1).astype(ids.dtype),
        "token_type_ids": np.zeros_like(ids),
        "prompt": np.array([1, 2]),
        "numbers": np.cos(np.arange(12, dtype=np.float32)).reshape(2, 6),
        "kind": np.array([0, 3]),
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


def roughly(stored, tolerance):
    """Equals a value of the same nesting whose floats are each within the tolerance."""
    if isinstance(stored, dict):
        return {key: roughly(value, tolerance) for key, value in stored.items()}
    if isinstance(stored, list):
        return [roughly(value, tolerance) for value in stored]
    return pytest.approx(stored, abs=tolerance) if isinstance(stored, float) else stored
