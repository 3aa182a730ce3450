"""Teachers from Hugging Face's transformers, from torchvision and from the user's own code."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from timm.data import ImageNetInfo

from slimgate import core
from slimgate.core import InputError
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.source import locate_teacher
from slimgate.pipelines.cli.main import main
from tests import nets
from tests.support import ARCHITECTURES, BRIEF, HUGGING_FACE, load_model, profile_by_macs, replace_stage, same_weights

OWN = {"architecture": "tests.nets:Net", "mean": [0.5] * 3, "std": [0.25] * 3, "image_size": 32}
PROCESSORS = {
    "vit": lambda: transformers.ViTImageProcessor(size={"height": 32, "width": 32}),
    "resnet": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8),
}


def save_hugging_face(folder, kind, labels, model_class=transformers.AutoModelForImageClassification):
    args = HUGGING_FACE[kind] | {"num_labels": len(labels), "id2label": dict(enumerate(labels))}
    model, processor = model_class.from_config(transformers.AutoConfig.for_model(kind, **args)), PROCESSORS[kind]()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor


def prepare(teacher, image):
    settings = teacher.spec.preprocessing
    return settings.normalise(settings.center_crop(settings.resize(image)))[None]


@pytest.fixture
def photo():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((300, 200))


@pytest.mark.parametrize("kind", HUGGING_FACE)
def test_a_hugging_face_model_keeps_its_weights_labels_and_preprocessing(kind, tmp_path, photo):
    original, processor = save_hugging_face(tmp_path, kind, ["moth", "ant", "bee"])
    teacher, needs_training = load_model(tmp_path, ["bee", "moth"])
    assert (teacher.spec.labels, needs_training) == (["moth", "bee"], False)
    inputs = processor(photo, return_tensors="pt").pixel_values
    torch.testing.assert_close(prepare(teacher, photo), inputs, atol=0.04, rtol=0)
    torch.testing.assert_close(teacher.model(inputs), original(inputs).logits[:, [0, 2]])


@pytest.mark.parametrize("model_type", ["vit", "their_own"])
def test_a_repositorys_own_code_is_never_run(model_type, tmp_path):
    save_hugging_face(tmp_path, "vit", ["a", "b"])
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = ("AutoConfig", "AutoImageProcessor", "AutoModelForImageClassification")
    for path in (tmp_path / "config.json", tmp_path / "preprocessor_config.json"):
        theirs = {"model_type": model_type, "auto_map": dict.fromkeys(classes, "theirs.Class")}
        path.write_text(json.dumps(json.loads(path.read_text()) | theirs))
    if model_type == "vit":
        assert load_model(tmp_path, ["a", "b"])[0].spec.labels == ["a", "b"]
    else:
        with pytest.raises(InputError, match="of the type their_own"):
            load_model(tmp_path, ["a", "b"])
    assert not (tmp_path / "ran").exists()


def test_a_hugging_face_imagenet_model_knows_wordnet_ids(tmp_path):
    save_hugging_face(tmp_path, "resnet", ImageNetInfo().label_descriptions())
    teacher, needs_training = load_model(tmp_path, ["beagle", "n02086240"])
    assert (teacher.spec.labels, needs_training) == (["n02086240", "beagle"], False)


def test_a_backbone_another_task_and_a_wrong_size_are_refused(tmp_path):
    save_hugging_face(tmp_path, "vit", ["a", "b"], transformers.AutoModel)
    with pytest.raises(InputError, match="holds no classifier"):
        load_model(tmp_path, [], task="image-classification")
    with pytest.raises(InputError, match=r"does not run on images of the shape \(3, 48, 48\)"):
        load_model(tmp_path, [], image_size=48)
    (tmp_path / "config.json").write_text('{"model_type": "bert", "architectures": ["BertForMultipleChoice"]}')
    with pytest.raises(InputError, match="BertForMultipleChoice of the type bert"):
        load_model(tmp_path, [])


def test_a_torchvision_model_is_fetched_once_and_takes_its_own_transform(tmp_path, monkeypatch, photo):
    original, published = torchvision.models.squeezenet1_1().eval(), torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    torch.save(original.state_dict(), tmp_path / "weights.pth")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(published.value, "url", (tmp_path / "weights.pth").as_uri())
    locate_teacher(ModelConfig(id="torchvision:squeezenet1_1"))
    (tmp_path / "weights.pth").unlink()
    teacher, _ = load_model("torchvision:squeezenet1_1", ["beagle", "dingo"])
    inputs = published.transforms()(photo)[None]
    torch.testing.assert_close(prepare(teacher, photo), inputs)
    torch.testing.assert_close(teacher.model(inputs), original(inputs)[:, [162, 273]])


def test_an_own_module_needs_its_preprocessing_and_is_imported_only_by_name(tmp_path):
    original, path = nets.Net(), tmp_path / "net.safetensors"
    save_file(original.state_dict(), path)
    with pytest.raises(InputError, match=r"Set model\.mean, model\.std, workload\.image_size"):
        load_model(path, [], architecture="tests.nets:Net")
    load_model(path, [], **OWN)[0].save(tmp_path / "bundle")
    for name in (None, "tests.nets:unprunable"):
        with pytest.raises(InputError, match=r"architecture='tests\.nets:Net'"):
            core.load(tmp_path / "bundle", architecture=name)
    assert same_weights(core.load(tmp_path / "bundle", architecture="tests.nets:Net"), original)


def test_an_untrained_module_needs_no_mean():
    teacher, _ = load_model("tests.nets:Net", [], pretrained=False, image_size=32)
    assert teacher.spec.preprocessing.normalise(torch.tensor([[[0, 255]]] * 3)).tolist() == [[[-1, 1]]] * 3


@pytest.mark.parametrize(
    ("name", "pretrained", "cause"),
    [
        ("tests.nets:Net", True, "has no weights"),
        ("tests.nets:Nett", False, "Cannot import"),
        ("pathlib:Path", False, "not an nn.Module"),
        ("torchvision:resnet81", False, "Did you mean resnet18"),
    ],
)
def test_a_wrong_name_is_refused(name, pretrained, cause):
    with pytest.raises(InputError, match=cause):
        load_model(name, [], pretrained=pretrained)


def test_an_own_module_is_found_in_the_current_folder_and_its_code_is_hashed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    file, config = tmp_path / "local_nets.py", ModelConfig(id="local_nets:Net", pretrained=False)
    file.write_text(Path(nets.__file__).read_text())
    before = locate_teacher(config).code_sha256
    file.write_text(file.read_text().replace("GELU", "SiLU"))
    assert locate_teacher(config).code_sha256 != before


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Net", "Wrapped", "dense", "swin"])
def test_the_whole_job_trains_prunes_and_quantizes(kind, images, monkeypatch):
    monkeypatch.setattr("slimgate.core.measure.frontier.LEAST_GAIN", 0)
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    name, args = ARCHITECTURES.get(kind, (f"tests.nets:{kind}", {}))
    settings = {"model.args": args, "model.mean": OWN["mean"], "model.std": OWN["std"], "probes.enabled": False}
    report = core.compress(name, images, speedup=1.5, precision="int8", settings=BRIEF | settings).report
    assert report.precision == "int8"
    assert report.student.macs < 0.7 * report.teacher.macs
    assert report.student.accuracy > 0.8


def test_inspect_lists_sites_reasons_and_the_best_speedup(capsys, monkeypatch):
    monkeypatch.setattr("slimgate.pipelines.cli.inspect.own_the_terminal", lambda verbose: None)
    monkeypatch.setattr("slimgate.core.run.inspection.profile_latency", profile_by_macs)
    model = ["model.pretrained=false", "model.args={middle: softmax}", "model.mean=[0,0,0]", "model.std=[1,1,1]"]
    command = ["inspect", "tests.nets:Net", "--set", *model, "workload.image_size=32"]
    assert main(command) == 0
    table = capsys.readouterr().out
    assert "Left whole: first (softmax in forward)" in table
    assert "Reachable:  5.0×" in table
    assert main([*command, "--json"]) == 0
    costliest = json.loads(capsys.readouterr().out)["sites"][0]
    assert (costliest["name"], costliest["units"], costliest["fewest"]) == ("second", 32, 16)
    assert costliest["time_share"] == pytest.approx(0.9 * 16 * 32 / (3 * 16 + 16 * 16 + 16 * 32), abs=0.005)
    assert main([*command, "finetune.steps=1"]) == 2
