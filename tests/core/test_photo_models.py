"""Detectors and segmenters of each library: as they are served, and after each lever."""

import logging

import numpy as np
import pytest
import torch

from slimgate.core.base.errors import InputError
from slimgate.core.config.loops import RefitConfig
from slimgate.core.config.recipe import QuantizeConfig
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import Judge, evaluate
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.shipping import ship
from slimgate.core.pruning.refit import refit_layers
from slimgate.core.pruning.views import Views
from slimgate.core.run.prediction import open_for_requests
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.serving import placement
from slimgate.core.structure.form import Form
from tests.families import cut
from tests.photos import open_subject
from tests.raw import photos

QUICK = ["detr", "unet", "yolov8"]
SLOW = ["conditional_detr", "rt_detr", "yolos", "segformer", "retinanet", "fcos", "ssd", "lraspp", "smp"]


@pytest.mark.parametrize("kind", [*QUICK, *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW)])
def test_it_answers_as_its_library_and_bears_every_lever(kind, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "slimgate"):
        teacher, data, reporting = open_subject(kind, tmp_path)
    assert "samples, the served teacher gives what" in caplog.text

    feed, form = Feed(data, teacher), Form(image_size=48 if teacher.structure.scaling.step <= 16 else 32)
    if decoder := teacher.structure.query_decoder:
        form = form.model_copy(update={"decoder_layers": 2, "queries": decoder.queries // 2 or None})
    base = teacher.formed(form)
    student = refit_layers(teacher, cut(base, np.random.default_rng(0)), feed, RefitConfig(rounds=1, samples=4), base)
    shipped = ship(student, PrecisionPlan(name="int8"), feed, QuantizeConfig(samples=4))
    shipped.save(tmp_path / "out")
    reopened = Bundle.open(tmp_path / "out")
    inputs = teacher.example(1)
    assert torch.equal(reopened.model(*inputs), student.model(*inputs))

    scores = evaluate(teacher, shipped, reporting, "cpu")
    assert scores.kl > 0
    assert all(len(found.pictures) == 2 for found in scores.disagreements)
    assert len(open_for_requests(tmp_path / "out").predict(list(photos()))) == 3


@pytest.mark.parametrize("layout", ["yolov5", "apart"])
def test_each_way_of_writing_a_dense_head_gives_the_same_candidates(layout, tmp_path):
    usual, other = (open_subject(kind, tmp_path / kind)[0] for kind in ("yolov8", layout))
    inputs = usual.example(2)
    torch.testing.assert_close(other.model(*inputs), usual.model(*inputs))


def test_a_resize_that_is_not_the_librarys_stops_the_run(tmp_path, monkeypatch):
    usual = placement.resized
    monkeypatch.setattr(placement, "resized", lambda *arguments: usual(*arguments)[:, ::-1])
    with pytest.raises(InputError, match="differs from transformers' processor and model in its pixels"):
        open_subject("detr", tmp_path)


def test_decoder_layers_that_change_nothing_are_dropped(tmp_path):
    teacher, data, _ = open_subject("detr", tmp_path)
    last = teacher.model.model.model.decoder.layers[2]
    with torch.no_grad():
        for layer in (last.self_attn.o_proj, last.encoder_attn.o_proj, last.mlp.fc2):
            layer.weight.zero_()
            layer.bias.zero_()
    views = Views(teacher, feed := Feed(data, teacher), Judge(teacher, feed))
    views.trim_decoder(lambda form: 0.97 + 0.01 * (form.decoder_layers or 3), aim=0.5, may_shrink=False)
    assert views.own.form == Form(decoder_layers=2)
    check_parity(export_onnx(teacher.formed(views.own.form)), teacher.example(1))
