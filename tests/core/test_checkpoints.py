"""Weights as training scripts save them."""

import argparse
import json
import pickle
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import torchvision
import transformers
from safetensors.torch import save_file

from slimgate.core import InputError, load
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.source import locate_teacher
from tests.support import ARCHITECTURES, COLOURS, load_model, make_teacher, same_weights
from tests.texts import LENGTH, MOODS, save_text_model

RESNET = {"architecture": "resnet18", "args": ARCHITECTURES["basic"][1], "labels": list(COLOURS)}


class AttributeDict(dict):
    pass


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def lightning(state):
    settings = AttributeDict(rate=0.1, folder=Path("data"), options=argparse.Namespace(depth=2))
    weights = under("net.", state) | {"loss.weight": torch.ones(3)}
    return {"epoch": 3, "state_dict": weights, "hyper_parameters": settings, "callbacks": {"best": torch.tensor(0.9)}}


SAVED = {
    "lightning": lightning,
    "tutorial": lambda x: {"model_state_dict": x, "optimizer_state_dict": {"state": {}}, "loss": torch.tensor(0.2)},
    "own_key": lambda x: {"weights": x, "epoch": 3},
    "compiled_inside": lambda x: {name.replace("layer1.", "layer1._orig_mod."): y for name, y in x.items()},
    "compiled_and_parallel": lambda x: {"model": under("module._orig_mod.", x)},
    "numpy": lambda x: {"state_dict": x, "best": np.float64(0.9), "history": np.arange(3), "step": np.int64(2)},
    "average": lambda x: {"state_dict": {name: 0 * y for name, y in x.items()}, "state_dict_ema": x},
}


@pytest.mark.parametrize("habit", SAVED)
def test_each_habit_gives_the_same_weights(habit, teacher, tmp_path):
    torch.save(SAVED[habit](teacher.model.state_dict()), tmp_path / "last.ckpt")
    assert same_weights(load_model(tmp_path / "last.ckpt", list(COLOURS), **RESNET)[0].model, teacher.model)


def test_a_model_that_asks_for_its_version_loads_from_safetensors(tmp_path):
    save_file((model := torchvision.models.mnasnet0_5()).state_dict(), path := tmp_path / "net.safetensors")
    teacher, _ = load_model(path, [], architecture="torchvision:mnasnet0_5", image_size=32)
    teacher.save(tmp_path / "bundle")
    assert same_weights(load(tmp_path / "bundle"), model)


def test_what_a_checkpoint_would_call_is_not_called(teacher, tmp_path):
    content = {"state_dict": teacher.model.state_dict(), "hook": Touches(tmp_path / "ran")}
    torch.save(content, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(content["hook"], 2))
    assert same_weights(load_model(tmp_path / "a.pt", list(COLOURS), **RESNET)[0].model, teacher.model)
    with pytest.raises(InputError, match="tensors alone"):
        load_model(tmp_path / "b.pt", list(COLOURS), **RESNET)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda model: model, "such as a whole model"),
        (lambda model: under("student.", model.state_dict()) | under("ema.", model.state_dict()), "student. and ema."),
        (lambda model: {"first": model.state_dict(), "second": model.state_dict()}, "first, second"),
        (lambda model: model.state_dict() | {"fc.lora_A.weight": torch.ones(1)}, "unmerged LoRA"),
    ],
)
def test_a_refusal_names_what_the_file_holds(content, cause, teacher, tmp_path):
    torch.save(content(teacher.model), tmp_path / "a.pt")
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path / "a.pt", list(COLOURS), **RESNET)


def assert_same_logits(teacher, model):
    inputs = teacher.example(2, ragged=True)
    torch.testing.assert_close(teacher.model(*inputs), model.eval()(**inputs.tensors).logits)


def test_shards_are_read_and_each_is_fingerprinted(tmp_path):
    model = save_text_model(tmp_path, "bert")
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size="80KB")
    assert_same_logits(load_model(tmp_path, list(MOODS), image_size=LENGTH)[0], model)
    source, last = locate_teacher(ModelConfig(id=str(tmp_path))), max(tmp_path.glob("model-*"))
    assert source.is_at_hand
    last.write_bytes(last.read_bytes()[:-4] + b"flip")
    assert not source.is_at_hand
    last.unlink()
    with pytest.raises(InputError, match=f"holds no {last.name}"):
        load_model(tmp_path, [])


def test_the_shards_of_another_library_are_read_and_must_lie_beside_their_index(tmp_path):
    state = (model := make_teacher().model).state_dict()
    places = {name: f"{number % 2}.safetensors" for number, name in enumerate(state)}
    for shard in set(places.values()):
        save_file({name: state[name] for name in state if places[name] == shard}, tmp_path / shard)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert same_weights(load_model(index, list(COLOURS), **RESNET)[0].model, model)
    index.write_text(json.dumps({"weight_map": {"fc.weight": "../0.safetensors"}}))
    with pytest.raises(InputError, match="its own folder"):
        load_model(index, list(COLOURS), **RESNET)


@pytest.mark.parametrize(("folder", "options"), [("adapter", {}), ("base", {}), ("base/run", {"use_dora": True})])
def test_an_adapter_is_merged_into_its_base_and_brings_its_head(folder, options, tmp_path):
    save_text_model(tmp_path / "base", "bert", transformers.AutoModel)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", id2label=dict(enumerate("abc"))
    )
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False, **options)
    (tuned := peft.get_peft_model(base, config)).save_pretrained(tmp_path / folder)
    settings = json.loads((path := tmp_path / folder / "adapter_config.json").read_text())
    path.write_text(json.dumps(settings | {"base_model_name_or_path": "/where/it/was/trained/base"}))
    teacher, untaught = load_model(tmp_path / folder, list("abc"), image_size=LENGTH, labels=list("abc"))
    assert not untaught
    assert_same_logits(teacher, tuned)
