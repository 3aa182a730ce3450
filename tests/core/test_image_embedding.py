"""Backbones as embedders of images."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from sklearn.neighbors import KNeighborsClassifier

from slimgate.core import InputError, compress, load
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.structure.form import Form
from tests.support import ARCHITECTURES, COLOURS, load_model, write_images
from tests.tasks import GATED, PLAIN, open_run, run_whole, score_rows

_LAYERS = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 6, "patch_size": 4}
BACKBONES = {
    "dinov2": ("dinov2", _LAYERS | {"image_size": 40, "layerscale_value": 0.7}),
    "swiglu": ("dinov2", _LAYERS | {"image_size": 32, "use_swiglu_ffn": True}),
    "vit": ("vit", _LAYERS | {"image_size": 32, "intermediate_size": 64}),
    "resnet": ("resnet", {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2]}),
}


def save_backbone(folder, kind):
    name, args = BACKBONES[kind]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, initializer_range=0.1, **args))
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return model.eval()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    write_images(folder / "train")
    write_images(folder / "test", {f"new {name}": colour for name, colour in COLOURS.items()}, count=12, seed=1)
    return folder


@pytest.mark.parametrize("kind", BACKBONES)
def test_a_backbone_of_transformers_gives_the_librarys_vector(tmp_path, images, kind):
    model, teacher = save_backbone(tmp_path, kind), open_run(tmp_path, images)[0]
    (pixels,) = inputs = teacher.example(2)
    output = model(pixels)
    expected = output.last_hidden_state[:, 0] if kind == "vit" else output.pooler_output.flatten(1)
    torch.testing.assert_close(teacher.model(pixels), expected)
    assert teacher.spec.architecture.task == "image-embedding"
    if kind != "resnet":
        assert "Resize" not in {node.op_type for node in export_onnx(teacher).onnx.graph().graph.node}
        unmerged = teacher.formed(Form(tokens=dict.fromkeys(teacher.structure.patches.blocks, 64)))
        torch.testing.assert_close(unmerged.model(pixels), expected, atol=1e-4, rtol=0)
        check_parity(export_onnx(teacher.formed(Form(image_size=24))), inputs)


@pytest.mark.parametrize("kind", ["basic", "vit"])
@pytest.mark.parametrize("setting", [{"model.args.num_classes": 0}, {"model.task": "image-embedding"}])
def test_a_classifier_of_timm_leaves_its_head_behind(tmp_path, images, kind, setting):
    name, args = ARCHITECTURES[kind]
    save_file((model := timm.create_model(name, **args).eval()).state_dict(), path := tmp_path / "model.safetensors")
    settings = {"model.architecture": name, "model.args": dict(args), "workload.image_size": 32} | setting
    teacher = open_run(path, images, **settings)[0]
    (pixels,) = teacher.example(2)
    torch.testing.assert_close(
        teacher.model(pixels), model.forward_head(model.forward_features(pixels), pre_logits=True)
    )
    assert teacher.structure.has_heads == (kind == "vit")


def test_the_checkpoint_of_a_deeper_model_is_refused(tmp_path, images):
    save_file(timm.create_model("resnet18", num_classes=3).state_dict(), path := tmp_path / "model.safetensors")
    settings = {"model.architecture": "resnet18", "model.args.layers": [1, 1, 1, 1], "model.task": "image-embedding"}
    with pytest.raises(InputError, match="does not fit resnet18: Unexpected"):
        open_run(path, images, **settings)


def test_the_vote_is_that_of_scikit_learn_with_each_image_left_out(tmp_path, images):
    save_backbone(tmp_path, "resnet")
    teacher, _, _, reporting = open_run(tmp_path, images)
    classes = np.unique([sample.truth for sample in reporting.samples], return_inverse=True)[1].flatten()
    vectors = torch.tensor(np.eye(8)[classes] + np.random.default_rng(0).normal(0, 0.6, (len(classes), 8))).float()
    found = score_rows(teacher.spec, reporting, lambda batch: vectors[[row.number for row in batch.truth]])
    voter, hits = KNeighborsClassifier(10, weights=lambda x: np.exp(-x / 0.07), metric="cosine"), []
    for left_out in np.eye(len(classes), dtype=bool):
        hits.append(voter.fit(vectors[~left_out], classes[~left_out]).predict(vectors[left_out]) == classes[left_out])
    assert (found.student.metric, found.student.score) == ("k-NN accuracy", pytest.approx(100 * np.mean(hits)))
    assert 30 < found.student.score < 95


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ("Mask2FormerForUniversalSegmentation", "the semantic ones"),
        ("BertForMultipleChoice", "reranking"),
        ("PegasusForConditionalGeneration", "it knows T5, mT5, BART, Marian and Whisper"),
        ("Wav2Vec2ForXVector", "As a module of your own"),
    ],
)
def test_a_refusal_names_the_nearest_thing_that_works(tmp_path, kind, advice):
    config = {"model_type": kind.split("For")[0].lower(), "architectures": [kind]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=f"no task for a {kind} .*{advice}"):
        load_model(tmp_path, [])


@pytest.mark.slow
def test_the_whole_job_keeps_the_teachers_space(tmp_path, images):
    save_backbone(tmp_path / "model", "dinov2")
    settings = GATED | {"target.speedup": 1.3, "probes.enabled": False, "workload.batch_size": 8}
    result = run_whole(tmp_path / "model", images, tmp_path / "out", "k-NN accuracy", settings)
    assert result.report.student.other_scores["k-NN accuracy on the teacher's index"] > 90
    assert torch.equal(load(tmp_path / "out")(pixels := torch.ones(1, 3, 32, 32)), result.model(pixels))


@pytest.mark.slow
def test_loose_images_are_judged_by_the_teacher(tmp_path):
    save_backbone(tmp_path / "model", "resnet")
    folder = write_images(tmp_path, {"loose": (100, 100, 100)}, count=60) / "loose"
    report = compress(tmp_path / "model", folder, precision="fp32", settings=PLAIN).report
    assert (report.metric, report.teacher.score) == ("neighbour overlap", 100)
    assert report.student.score == pytest.approx(100 * report.agreement)
