"""What the fingerprint step's outputs hash to, and which steps take them."""

import inspect
import shutil
from pathlib import Path

from PIL import Image
from safetensors.torch import save_file

from slimgate import core, steps
from slimgate.core.base.hashing import hash_code
from slimgate.core.run import stages
from slimgate.pipelines import load_recipe
from slimgate.steps.code import Code
from slimgate.steps.materializers import RecordMaterializer
from tests.support import write_images


def keys(folder, **settings):
    model = {"model.id": str(folder / "model.safetensors"), "model.architecture": "resnet18"}
    recipe = load_recipe(None, model | {"data.path": str(folder / "data"), "target.speedup": 2} | settings)
    return [RecordMaterializer("").compute_content_hash(record) for record in stages.fingerprint(recipe)]


def test_each_change_moves_only_its_own_key(tmp_path, teacher):
    first = write_images(tmp_path / "first" / "data" / "train", count=5).parents[1]
    write_images(first / "data" / "val", count=2, seed=1)
    state = teacher.model.state_dict()
    save_file(state, first / "model.safetensors")
    before, second = keys(first), shutil.copytree(first, tmp_path / "second")

    def changed(**settings):
        names = ("teacher", "training", "reporting")
        return {name for name, old, new in zip(names, before, keys(second, **settings), strict=True) if old != new}

    assert changed() == set()
    assert changed(seed=1) == changed(**{"augment.flip": False}) == {"training"}
    Image.new("RGB", (40, 32)).save(second / "data" / "train" / "red" / "0.png")
    assert changed() == {"training"}
    state["fc.bias"][0] += 1
    save_file(state, second / "model.safetensors")
    assert changed() == {"teacher", "training"}


def test_an_edit_in_core_changes_the_code_hash_that_every_step_takes(tmp_path):
    original = Path(core.__file__).parent
    copy = shutil.copytree(original, tmp_path / "core")
    assert hash_code(copy) == hash_code(original)
    with (copy / "pruning" / "refit.py").open("a") as file:
        file.write("_ROWS = 1\n")
    assert hash_code(copy) != hash_code(original)
    for name in set(steps.__all__) - {"fingerprint"}:
        assert "code" in inspect.signature(getattr(steps, name).entrypoint).parameters


def test_a_pod_can_tell_that_its_image_is_another_build():
    code = Code.here("the user's modules")
    assert code.is_here
    assert not code.model_copy(update={"slimgate_sha256": "0"}).is_here
    assert not code.model_copy(update={"libraries": code.libraries | {"torch": "1.0"}}).is_here
