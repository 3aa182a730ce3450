"""An encoder's embedding table in int8."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from slimgate.core.config.recipe import QuantizeConfig, Workload
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.timer import Comparison
from slimgate.core.precision.shipping import ship
from slimgate.core.precision.survey import survey_precisions
from slimgate.core.runtimes.onnx_runtime import open_session, run_session
from tests.tasks import open_run
from tests.texts import LENGTH, save_text_model, write_reviews

TABLE = "bert.embeddings.word_embeddings.weight"


@pytest.mark.parametrize("has_outliers", [False, True])
def test_the_table_is_rounded_where_that_costs_nothing(tmp_path, monkeypatch, has_outliers):
    model = save_text_model(tmp_path / "model", "bert", vocab_size=6000)
    if has_outliers:  # The positions take the large value away again, and the rest of each row is lost beside it.
        state = load_file(tmp_path / "model/model.safetensors")
        state[TABLE][:, 0] += 100
        state["bert.embeddings.position_embeddings.weight"][:, 0] -= 100
        save_file(state, tmp_path / "model/model.safetensors", {"format": "pt"})
    settings = {"workload.sequence_length": LENGTH}
    teacher, _, data, _ = open_run(tmp_path / "model", write_reviews(tmp_path / "reviews.csv", 120), **settings)
    timing = Comparison(np.full((1, 3), 2.0), np.ones((1, 3)))
    monkeypatch.setattr("slimgate.core.precision.survey.time_against", lambda *_: timing)
    plan = survey_precisions(teacher, data, "int8", Workload(), QuantizeConfig(), False).candidates[0].precision

    file, inputs = ship(teacher, plan, Feed(data, teacher), QuantizeConfig()).onnx, teacher.example(4)
    assert (file.size > 4 * 6000 * 48) == has_outliers
    with torch.no_grad():
        expected = model(**inputs.tensors).logits
    np.testing.assert_allclose(
        run_session(open_session(file, "cpu", 1), inputs.arrays())["logits"], expected, atol=0.15
    )
