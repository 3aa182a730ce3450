import re
from pathlib import Path

import pytest
import yaml

from slimgate.core import InputError
from slimgate.core.config.settings import recipe_keys
from slimgate.pipelines import load_recipe

MINIMAL = {"model.id": "resnet18", "data.path": "images", "target.speedup": 2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"finetune.stepz": 3}, "unknown key finetune.stepz (did you mean finetune.steps?)"),
        ({"speedup": 3}, "did you mean target.speedup?"),
        ({"finetune.steps": -1}, "finetune.steps: input should be greater than or equal to 0"),
        ({"finetune.steps": True}, "finetune.steps: true is not a valid value"),
        ({"finetune.learning_rate": "fast"}, "finetune.learning_rate: input should be a valid number"),
        ({"precision": "int4"}, "'int8', 'w8' or 'w4', or 'auto' (got 'int4')"),
        ({"finetune": 3}, "finetune is a section"),
        ({"seed": 1, "seed.x": 1}, "seed holds a value"),
        ({"finetune.accumulation": 99, "finetune.batch_size": 16}, "cannot exceed batch_size"),
        ({"target.speedup": "nan"}, "target.speedup: input should be a finite number"),
        ({"target.speedup": 0.5}, "target.speedup: input should be greater than or equal to 1"),
        ({"target.speedup": None}, "give one of --speedup"),
        ({"target.latency_ms": 5}, "not both"),
        ({"precision": "fp16"}, "fp16 is not available for onnxruntime on cpu"),
        ({"precision": "int8", "workload.runtime": "pytorch"}, "int8 is not available for pytorch"),
        ({"qat.steps": 5}, "needs the precision int8"),
        ({"qat.learning_rate": 0.1}, "learning_rate has no effect without steps"),
        ({"sparsity.zeros": 50}, "a share between 0 and 1"),
        ({"sparsity.scores": "file"}, "scores has no effect without zeros"),
        ({"sparsity.zeros": 0.5, "target.speedup": None, "target.max_drop": 1}, "add a latency target"),
        ({"plain.ratio": 0.5, "search.steps": 9}, "search.steps has no effect beside plain.ratio"),
        ({"plain.ratio": 0.5, "plain.norm": "l1", "plain.scores": "file"}, "norm has no effect beside scores"),
        ({"masked.ratio": 0.5}, "ratio has no effect without mode"),
        ({"masked.mode": "before", "masked.normalise": "none"}, "normalise has no effect on the target tokens"),
        ({"masked.mode": "beside", "masked.steps": 5}, "steps has no effect beside the fine-tune"),
        ({"masked.mode": "beside", "finetune.steps": 0}, "no fine-tune to be beside"),
        ({"masked.mode": "before", "masked.token_ids": "file"}, "those of the centre crop"),
        ({"finetune.memory_gb": 4, "finetune.batch_size": 8}, "needs batch_size auto"),
        ({"masked.mode": "before", "target.speedup": 1}, "nothing to recover"),
        ({"masked.mode": "before", "masked.vocabulary": 32768}, "5000 at most"),
        ({"plain.ratio": 0.5, "target.speedup": [2, 3]}, "target.speedup"),
    ],
)
def test_a_bad_setting_gets_one_message_that_names_it(settings, message):
    with pytest.raises(InputError) as raised:
        load_recipe(None, MINIMAL | settings)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_missing_keys_name_their_flags():
    with pytest.raises(InputError, match=r"give --model.*give --data"):
        load_recipe()


def test_yaml_gets_two_of_four_through_and_a_ratio_needs_no_target(tmp_path):
    text = "model: {id: resnet18}\ndata: {path: images}\nplain: {ratio: 0.5}\nsparsity:\n  zeros: 2:4\n  scores: own\n"
    (tmp_path / "recipe.yaml").write_text(text)
    recipe = load_recipe(tmp_path / "recipe.yaml")
    assert (recipe.sparsity.zeros, recipe.sparsity.scores, recipe.target.speedup) == ("2:4", str(tmp_path / "own"), 1)
    assert recipe.promotion.mode == "off"


def test_settings_win_over_the_recipe():
    recipe = load_recipe("quickstart", {"target.latency_ms": 3, "finetune.steps": 7})
    assert (recipe.target.speedup, recipe.target.latency_ms) == (None, 3)
    assert (recipe.finetune.steps, recipe.precision) == (7, "fp32")


def test_a_file_is_read_as_its_author_meant(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "model: {id: timm/resnet18, labels: [0, 1]}\ndata: {path: images}\ntarget: {speedup: 2}\n"
        "finetune: {learning_rate: 1e-4, mixed_precision: off}\nsearch:\n"
    )
    recipe = load_recipe(path)
    assert (recipe.model.id, recipe.data.path) == ("timm/resnet18", str(tmp_path / "images"))
    assert recipe.model.labels == ["0", "1"]
    assert (recipe.finetune.learning_rate, recipe.finetune.mixed_precision) == (1e-4, "off")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n\tid: a\n", "Line 2 has a tab"),
        ("model:\n  id:\xa0a\n  std: 1\n", "Line 2 has a tab or a no-break"),
        ("seed: 1\nseed: 2\n", "line 2: seed is given twice"),
        ("a: [1\n", "line 2"),
        ("- 1\n", "must hold keys"),
    ],
)
def test_a_malformed_file_is_refused(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "recipe.yaml")


def test_the_reference_lists_every_key_with_its_default():
    page = (Path(__file__).parents[2] / "docs" / "recipe.md").read_text(encoding="utf-8")
    documented = {}
    for key, default in re.findall(r"^\| `([\w.*]+)` \| (?:`(.*?)` )?\|", page, re.MULTILINE):
        for section in ("train_teacher", "search", "finetune") if "*" in key else ("",):
            documented[key.replace("*", section)] = yaml.safe_load(default)
    assert sorted(documented) == sorted(recipe_keys())
    assert load_recipe(None, documented | MINIMAL) == load_recipe(None, MINIMAL)
