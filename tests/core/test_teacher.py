import argparse
import json

import pytest
import torch
from safetensors.torch import save_file

from slimgate.core import InputError
from slimgate.core.config.loops import TeacherTrainingConfig
from slimgate.core.models.bundle import Bundle
from slimgate.core.tasks.teacher_checks import check_teacher
from slimgate.core.training.supervised import train_teacher
from tests.support import ARCHITECTURES, load_model, make_feed, make_teacher, same_weights


def write_model(folder, kind="basic", outputs=4, labels=("zebra", "ant", "Sea Lion", "moth")):
    model = make_teacher(kind, num_classes=outputs).model
    name, args = ARCHITECTURES[kind]
    settings = {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "crop_pct": 0.8}
    config = {"architecture": name, "model_args": args, "pretrained_cfg": settings, "label_names": labels}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def test_classes_map_by_name_and_the_head_is_narrowed(tmp_path, messages):
    original = write_model(tmp_path)
    teacher, needs_training = load_model(tmp_path, ["ant", "sea_lion", "zebra"])
    assert teacher.spec.labels == ["zebra", "ant", "sea_lion"]
    assert not needs_training
    inputs = teacher.example(2)
    torch.testing.assert_close(teacher.model(*inputs), original(*inputs)[:, :3])
    assert "3 of the model's 4 classes" in messages.text


def test_all_classes_stay_on_request_or_without_labels(tmp_path):
    write_model(tmp_path)
    assert load_model(tmp_path, ["ant", "sea_lion"], keep_all=True)[0].spec.labels == [
        "zebra",
        "ant",
        "sea_lion",
        "moth",
    ]
    assert load_model(tmp_path, [])[0].spec.labels == ["zebra", "ant", "Sea Lion", "moth"]


def test_imagenet_classes_match_by_wordnet_id_or_name(tmp_path):
    original = write_model(tmp_path, outputs=1000, labels=None)
    teacher, _ = load_model(tmp_path, ["golden_retriever", "n02086240"])
    assert teacher.spec.labels == ["n02086240", "golden_retriever"]
    assert torch.equal(teacher.model.fc.weight, original.fc.weight[[155, 207]])
    with pytest.raises(InputError, match="same output"):
        load_model(tmp_path, ["Shih-Tzu", "n02086240"])


def test_preprocessing_comes_from_the_teachers_config(tmp_path):
    write_model(tmp_path)
    own = load_model(tmp_path, [])[0].spec.preprocessing
    assert (own.mean, own.std, own.crop_pct, own.image_size) == ([0.1, 0.2, 0.3], [0.4, 0.5, 0.6], 0.8, 32)
    assert load_model("timm/vit_tiny_patch16_224", [], pretrained=False)[0].spec.preprocessing.std == [0.5] * 3


def test_a_vit_takes_another_image_size_and_reloads(tmp_path):
    write_model(tmp_path, "vit")
    teacher, _ = load_model(tmp_path, [], image_size=48)
    teacher.save(tmp_path / "bundle")
    inputs = teacher.example(1)
    assert inputs.tensors["images"].shape[-1] == 48
    torch.testing.assert_close(Bundle.open(tmp_path / "bundle").model(*inputs), teacher.model(*inputs))
    with pytest.raises(InputError, match="multiple of the patch size"):
        load_model(tmp_path, [], image_size=50)


def test_unknown_classes_mean_training_but_a_slip_is_refused(tmp_path):
    write_model(tmp_path)
    teacher, needs_training = load_model(tmp_path, ["rose", "tulip"])
    assert needs_training
    assert teacher.spec.labels == ["rose", "tulip"]
    with pytest.raises(InputError, match="named zebbra"):
        load_model(tmp_path, ["ant", "moth", "zebbra"])
    with pytest.raises(InputError, match="named rose, tulip"):
        load_model(tmp_path, ["rose", "tulip"], train=False)


def test_a_bare_checkpoint_needs_its_architecture_and_labels(tmp_path):
    model, path = make_teacher().model, tmp_path / "model.pth"
    torch.save({"state_dict": {f"module.{name}": value for name, value in model.state_dict().items()}}, path)
    classes, config = ["a", "b", "c"], {"architecture": "resnet18", "args": ARCHITECTURES["basic"][1]}
    with pytest.raises(InputError, match=r"model\.architecture"):
        load_model(path, classes)
    with pytest.raises(InputError, match="does not fit resnet18"):
        load_model(path, classes, architecture="resnet18")
    with pytest.raises(InputError, match="order of the classes"):
        load_model(path, classes, **config)
    teacher, _ = load_model(path, classes, labels=["c", "a", "b"], **config)
    assert teacher.spec.labels == ["c", "a", "b"]
    assert same_weights(teacher.model, model)


def test_a_pickled_object_is_not_loaded(tmp_path):
    torch.save({"parser": argparse.HelpFormatter}, tmp_path / "model.pt")
    with pytest.raises(InputError, match="tensors alone"):
        load_model(tmp_path / "model.pt", [], architecture="resnet18")


@pytest.mark.parametrize(("model_id", "cause"), [("timm/resnet18x", "Did you mean"), ("./gone.pth", "does not exist")])
def test_a_wrong_id_is_refused(model_id, cause):
    with pytest.raises(InputError, match=cause):
        load_model(model_id, [])


def test_a_hub_that_cannot_be_reached_is_named():
    with pytest.raises(InputError, match=r"Cannot download config\.json of nobody/nothing"):
        load_model("nobody/nothing", [])


def test_training_teaches_the_classes_and_shuffled_labels_stop_the_run(teacher, feed, images):
    trained, _ = train_teacher(teacher, feed, TeacherTrainingConfig(steps=50, batch_size=16), pretrained=False)
    check_teacher(trained, feed, trained_here=True)
    shuffled = Bundle(trained.model, trained.spec.model_copy(update={"labels": ["green", "red", "blue"]}))
    with pytest.raises(InputError, match=r'model.labels=\["blue", "green", "red"\]'):
        check_teacher(shuffled, make_feed(shuffled, images), trained_here=False)
