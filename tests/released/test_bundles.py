"""The bundles of each release give today what they gave then."""

import json
from typing import get_type_hints

import numpy as np
import onnxruntime
import pytest
import torch

from slimgate.core import compress, load
from tests.released.archive import bundle_folder
from tests.released.expected import BUNDLES, as_much_as, inputs_for, outputs_of, recorded, roughly

ALL = [(release, name) for release, names in BUNDLES.items() for name in names]
# Release c0ee856 had no `slimgate predict`, and a module of one's own takes no raw inputs.
SERVED = [(release, name) for release, name in ALL if recorded(release, name).get("served")]


def in_pytorch(folder, inputs, names):
    """The outputs of the bundle's PyTorch model, under the names that its file gives them."""
    architecture = json.loads((folder / "manifest.json").read_bytes())["architecture"]
    model = load(folder, architecture=architecture["name"] if architecture["library"] == "python" else None)
    with torch.no_grad():
        outputs = model(*(torch.from_numpy(array) for name, array in inputs.items() if "past" not in name))
    if isinstance(outputs, dict):
        return outputs
    return dict(zip(names, [outputs] if len(names) == 1 else outputs, strict=True))


@pytest.mark.parametrize(("release", "name"), ALL)
def test_it_predicts_the_same_in_onnx_and_in_pytorch(release, name, untouched_project):
    folder, stored = bundle_folder(release, name), recorded(release, name)
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    inputs, from_file = inputs_for(session), outputs_of(session)
    from_module = in_pytorch(folder, inputs, list(from_file))
    for output, values in from_file.items():
        expected = np.array(stored[output])
        np.testing.assert_allclose(values, expected, atol=1e-4)
        # What a model gives for a padded token means nothing.
        real = inputs["attention_mask"] == 1 if expected.shape[:2] == np.shape(inputs.get("attention_mask")) else ...
        np.testing.assert_allclose(from_module[output].numpy()[real], expected[real], atol=1e-4)


@pytest.mark.parametrize(("release", "name"), ALL)
def test_it_scores_the_same_through_its_own_preprocessing(release, name, untouched_project, slimgate):
    stored = recorded(release, name)["scores"]
    scores = slimgate("evaluate", bundle_folder(release, name), *BUNDLES[release][name], "--json")
    assert as_much_as(stored, scores) == roughly(stored, 3e-3)


@pytest.mark.parametrize(("release", "name"), SERVED)
def test_it_gives_the_same_answers_to_raw_inputs(release, name, untouched_project, slimgate):
    for request in recorded(release, name)["served"]:
        answers = slimgate("predict", bundle_folder(release, name), *request["arguments"], "--json")
        assert as_much_as(request["answers"], answers) == roughly(request["answers"], 1e-4)


@pytest.mark.parametrize(("release", "name"), ALL)
def test_its_report_opens_whole(release, name):
    text = (bundle_folder(release, name) / "report.json").read_text(encoding="utf-8")
    report = get_type_hints(get_type_hints(compress)["return"])["report"].model_validate_json(text)
    assert as_much_as(json.loads(text), report.model_dump(mode="json")) == json.loads(text)
