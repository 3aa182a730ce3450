"""A scheduled run over some weeks: new rows, a retrained teacher, and data that has drifted."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.pipeline.project import Project, ran
from tests.pipeline.stubs import Webhook
from tests.support import COLOURS, make_feed, make_teacher, write_images

pytestmark = pytest.mark.slow

TEACHER = {
    **{"model.id": "./teacher.safetensors", "model.architecture": "vit_tiny_patch16_224", "model.pretrained": True},
    **{"model.labels": list(COLOURS), "model.mean": [0.5] * 3, "model.std": [0.25] * 3, "model.crop_pct": 1.0},
}


def train(teacher, folder, steps):
    feed, optimizer = make_feed(teacher, folder / "data"), torch.optim.Adam(teacher.model.parameters(), 1e-3)
    for batch in feed.batches("test", range(steps), 16):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(teacher.model(*batch.inputs), batch.targets).backward()
        optimizer.step()
    save_file(teacher.model.state_dict(), folder / "teacher.safetensors")


def add_images(folder, count):
    for path in write_images(folder / "more", count=count, seed=1).glob("*/*.png"):
        path.rename(folder / "data" / path.parent.name / f"new-{path.name}")


def add_images_that_the_champion_gets_wrong(folder, teacher, champion):
    """Greyish noise, labelled as the teacher sees it."""
    rng = np.random.default_rng(0)
    pixels = rng.normal(rng.uniform(90, 160, (3000, 1, 1, 3)), 40, (3000, 32, 32, 3)).clip(0, 255).astype(np.uint8)
    images = ((pixels.transpose(0, 3, 1, 2) / 255 - 0.5) / 0.25).astype(np.float32)
    wanted = teacher.model(torch.from_numpy(images)).argmax(1).numpy()
    session = onnxruntime.InferenceSession(champion, providers=["CPUExecutionProvider"])
    wrong = np.flatnonzero(session.run(None, {"images": images})[0].argmax(1) != wanted)[:60]
    assert len(wrong) == 60
    for number in wrong:
        Image.fromarray(pixels[number]).save(folder / "data" / list(COLOURS)[wanted[number]] / f"odd-{number}.png")


def test_new_rows_then_a_retrained_teacher_then_a_drifted_set(tmp_path, cli):
    project, teacher = Project(tmp_path, "vit"), make_teacher("vit")
    workspace = ("--workspace", tmp_path / ".slimgate")
    train(teacher, tmp_path, 60)
    first = project.run(**TEACHER)
    champion = (tmp_path / "out/model.onnx").read_bytes()
    assert (first["start"]["changes"], first["promotion"]["decision"]) == (None, "promoted")

    add_images(tmp_path, 3)
    second = project.run(**TEACHER)
    assert second["start"]["changes"] == ["the data has changed (120 samples before, and 129 now)"]
    assert (second["start"]["route"], second["promotion"]["decision"]) == ("kept", "kept")
    assert second["registered_model"] == first["registered_model"]
    assert second["origin"]["data_sha256"] != first["origin"]["data_sha256"]
    assert (tmp_path / "out/model.onnx").read_bytes() == champion
    assert "Distilling" not in project.output
    assert "no search was run" in project.output

    assert project.call(project.command(action=("run", "--force-search"), **TEACHER)) == 0
    forced = json.loads((tmp_path / "out/report.json").read_text())
    assert (forced["start"]["changes"], forced["start"]["route"]) == ([], "weights")
    assert (forced["kept"], forced["stages"]["cut"]["kl"] < first["stages"]["cut"]["kl"]) == (first["kept"], True)

    train(teacher, tmp_path, 3)
    third = project.run(**TEACHER)
    assert (third["start"]["changes"], third["start"]["route"]) == (["the teacher has other weights"], "plan")
    assert "latency profile still holds" in project.output
    assert (third["kept"], third["drop"] < 5) == (first["kept"], True)

    serving = project.mlflow.get_model_version_by_alias("colours", "champion")
    files = tmp_path / ".slimgate/mlflow/models" / serving.source.removeprefix("models:/") / "artifacts"
    add_images_that_the_champion_gets_wrong(tmp_path, teacher, files / "model.onnx")
    with Webhook() as webhook:
        project.environment["SLIMGATE_ALERT_WEBHOOK"] = webhook.url
        fourth = project.run(**TEACHER)
        assert "the champion, no longer keeps its limits on new data" in webhook.take()[0]
        assert fourth["start"]["score"]["drop"] > 5
        assert fourth["registered_model"] != f"models:/colours/{serving.version}"

        # With nothing new, the next run repeats no work and no alert about the champion.
        again = project.run(**TEACHER)
        assert (ran(again), again["registered_model"]) == (set(), fourth["registered_model"])
        assert not [text for text in webhook.take() if "no longer keeps" in text]

    versions = json.loads(cli("models", "colours", "--json", *workspace)[1])["versions"]
    assert [score["missed"] for score in versions[0]["scores"][:2]] == [[], []]
    assert versions[int(serving.version) - 1]["scores"][-1] == fourth["start"]["score"]
    assert fourth["start"]["score"]["missed"][0] in cli("models", "colours", *workspace)[1]
