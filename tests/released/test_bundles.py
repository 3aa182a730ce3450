"""The release's bundles of an image classifier, a text classifier and a language model."""

import json
from typing import get_type_hints

import numpy as np
import onnxruntime
import pytest
import torch

from slimgate.core import compress, load
from tests.released.archive import BUNDLES
from tests.released.expected import as_much_as, inputs_for

DATA = {"colours": "colours", "reviews": "reviews.csv", "prose": "prose.txt"}
pytestmark = pytest.mark.parametrize("name", DATA)


def expected(name):
    return json.loads((BUNDLES / f"{name}.json").read_text())


def test_it_predicts_the_same_in_onnx_and_in_pytorch(name):
    session = onnxruntime.InferenceSession(BUNDLES / name / "model.onnx", providers=["CPUExecutionProvider"])
    inputs, logits = inputs_for(session), np.array(expected(name)["logits"])
    np.testing.assert_allclose(session.run(["logits"], inputs)[0], logits, atol=1e-4)
    with torch.no_grad():
        ours = load(BUNDLES / name)(*(torch.from_numpy(x) for key, x in inputs.items() if "past" not in key))
    real = inputs["attention_mask"] == 1 if name == "prose" else ...
    np.testing.assert_allclose(ours.numpy()[real], logits[real], atol=1e-4)


def test_it_scores_the_same_through_its_own_preprocessing(name, slimgate):
    stored, scores = expected(name)["scores"], slimgate("evaluate", BUNDLES / name, "--data", DATA[name], "--json")
    assert as_much_as(stored, scores) == {key: x and pytest.approx(x, abs=3e-3) for key, x in stored.items()}


def test_its_report_opens_whole(name):
    text = (BUNDLES / name / "report.json").read_text(encoding="utf-8")
    report = get_type_hints(get_type_hints(compress)["return"])["report"].model_validate_json(text)
    assert as_much_as(json.loads(text), report.model_dump(mode="json")) == json.loads(text)
