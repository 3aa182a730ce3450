"""The policy and the commands that move aliases, on a real registry."""

import functools
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient

from slimgate.core.base.errors import Fault, Withheld
from slimgate.core.config.recipe import Workload
from slimgate.core.data.copies import seen_in
from slimgate.core.measure.timer import Comparison, time_against
from slimgate.core.runtimes.export import export_onnx
from slimgate.pipelines.workspace import Workspace
from slimgate.steps.tracking import lock, promotion, scores, tags
from slimgate.steps.tracking.aliases import Aliases
from slimgate.steps.tracking.listing import find_run
from slimgate.steps.tracking.versions import BrokenVersion
from tests.machine import Machine
from tests.pipeline.registry import decide, submit
from tests.shipped import colour_reader, make_report
from tests.support import make_data, make_teacher

reader = functools.cache(colour_reader)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace.at(tmp_path_factory.mktemp("registry"))


@pytest.fixture
def model(request, workspace, images, monkeypatch, cli):
    class Model:
        name = re.sub(r"\W+", "-", request.node.name)
        speedup = 1.0

        def run(self, shipped, policy=None, **of_report):
            return self.decide(submit(self.name, shipped, **of_report), **policy or {})

        def decide(self, number, **policy):
            return decide(self.name, number, reader(3), make_data(images).train, **policy)

        def cli(self, command, *arguments):
            return cli(command, self.name, *arguments, "--workspace", workspace.root)

        def folder(self, number):
            return Path(MlflowClient().get_model_version_download_uri(self.name, str(number)).removeprefix("file://"))

        @property
        def aliases(self):
            return Aliases(self.name).current()

    model = Model()
    timing = "slimgate.core.reports.contest.time_against"
    monkeypatch.setattr(timing, lambda *_, **__: Comparison(np.full((1, 3), model.speedup), np.ones((1, 3))))
    workspace.activate()
    workspace.open_experiment("slimgate")
    return model


def test_the_better_model_wins_and_a_loser_says_why(model):
    assert model.run(reader(2)).decision == "promoted"
    lost = model.run(reader(1))
    assert (lost.decision, lost.champion, lost.contest.gain) == ("rejected", 1, pytest.approx(-100 / 3))
    assert model.aliases == {"champion": 1, "challenger": 2}
    assert "33.33 points worse" in MlflowClient().get_model_version(model.name, "2").tags["slimgate.reason"]
    assert model.run(reader(3)).decision == "promoted"
    assert model.run(reader(3)).decision == "kept"

    listed = json.loads(model.cli("models", "--json")[1])
    assert [x["decision"] for x in listed["versions"]] == ["replaced", "rejected", "promoted"]
    assert [(x["previous"], x["version"], "@" in x["who"]) for x in listed["history"]] == [
        (None, 1, True),
        (1, 3, True),
    ]
    assert "it beats version 1" in model.cli("models")[1]


def test_a_champion_that_breaks_its_limit_on_new_data_yields_to_a_slower_model_that_keeps_it(model):
    model.run(reader(3), data_sha256="old")
    check = scores.score_of(make_report(), {tags.TEACHER: "first", tags.DATA: "new"}, ["the quality dropped"])
    scores.record(MlflowClient().get_model_version(model.name, "1"), check.model_copy(update={"when": "2999"}))
    model.speedup = 0.8
    assert model.run(reader(3, 1), data_sha256="other").decision == "rejected"
    assert model.run(reader(3, 2), data_sha256="new").decision == "promoted"


def test_an_equal_model_needs_a_clear_gain_in_speed_and_gets_one_try(model):
    model.run(reader(3))
    model.speedup = 1.03
    assert model.run(reader(3, 1)).decision == "rejected"
    model.speedup = 1.3
    assert model.run(reader(3, 1)).decision == "rejected"
    assert model.run(reader(2)).decision == "rejected"
    assert model.run(reader(3, 2)).decision == "promoted"


@pytest.mark.parametrize("report", [{"missed": ["the speed-up is too low"]}, {"drop": 20.0}])
def test_a_first_version_must_keep_the_limits(model, report):
    assert model.run(reader(3), **report).decision == "rejected"
    assert model.aliases == {"challenger": 1}
    assert model.cli("promote", 1)[0] == 2
    assert model.cli("promote", 1, "--force")[0] == 0
    assert model.aliases == {"champion": 1}
    assert "forced, although" in Aliases(model.name).history()[-1].why


@pytest.mark.parametrize("report", [{"samples": 6}, {"blind_spot": "all samples are of one class"}])
def test_a_limit_that_could_not_be_checked_waits_for_a_person(model, report):
    held = model.run(reader(3), **report)
    assert (held.decision, held.champion, "cannot be checked" in held.reason) == ("pending", None, True)
    assert model.cli("promote")[0] == 0
    assert model.aliases == {"champion": 1}


def test_a_withheld_contest_moves_nothing_and_is_held_again(model, monkeypatch):
    model.run(reader(2))
    with monkeypatch.context() as busy, pytest.raises(Withheld):
        spoilt = Machine(queued=lambda call: 0.02)
        busy.setattr("slimgate.core.reports.contest.time_against", lambda *_, **__: spoilt.compare(6, threads=2))
        model.run(reader(3))
    assert model.aliases == {"champion": 1}
    assert model.decide(2).decision == "promoted"


def test_other_labels_inputs_or_workloads_are_not_comparable(model):
    model.run(reader(1))
    darker = reader(1).spec.preprocessing.model_copy(update={"mean": [0.4] * 3})
    for shipped, report, reason in [
        (colour_reader(3, labels=["blue", "green", "pink"]), {}, "other labels (not in both: pink, red)"),
        (colour_reader(3, labels=["red", "green", "blue"]), {}, "orders its labels otherwise"),
        (colour_reader(3, preprocessing=darker), {}, "other preprocessing"),
        (reader(3), {"workload": Workload(image_size=32, batch_size=8)}, "another workload"),
    ]:
        outcome = model.run(shipped, **report)
        assert (outcome.decision, outcome.champion, reason in outcome.reason) == ("incomparable", 1, True)
    assert "another workload" in model.cli("promote", 5)[1]


def test_on_a_pytorch_workload_the_modules_are_timed(model, monkeypatch):
    timed = []
    monkeypatch.setattr(
        "slimgate.core.reports.contest.time_against", lambda *x, **named: timed.append(x) or time_against(*x, **named)
    )
    for width in (16, 8):
        shipped = export_onnx(make_teacher(channels=[width] * 4))
        outcome = model.run(shipped, workload=Workload(runtime="pytorch", image_size=32))
    ((champion, challenger, *_),) = timed
    assert (champion.model.fc.in_features, challenger.model.fc.in_features) == (16, 8)
    assert outcome.contest.measure == "top-1"


@pytest.mark.parametrize("damage", ["model.onnx", "MLmodel", "everything"])
def test_a_version_that_does_not_work_gets_no_alias_even_by_force(model, damage):
    submit(model.name, reader(3))
    shutil.rmtree(model.folder(1)) if damage == "everything" else (model.folder(1) / damage).write_text("?")
    with pytest.raises(BrokenVersion):
        model.decide(1)
    status, message = model.cli("promote", 1, "--force")
    assert (status, "does not work" in message, model.aliases) == (1, True, {})


@pytest.mark.parametrize("timed_again", [{}, {"speedup": 2.2}])
def test_a_damaged_champion_is_replaced_by_its_own_copy_and_by_no_other(model, timed_again):
    model.run(reader(2))
    (model.folder(1) / "model.onnx").write_text("?")
    assert model.run(reader(3)).decision == "incomparable"
    assert (model.run(reader(2), **timed_again).decision, model.aliases["champion"]) == ("promoted", 3)


def test_manual_mode_waits_for_approval(model):
    manual = {"mode": "manual"}
    assert model.run(reader(1), manual).decision == "pending"
    assert model.aliases == {"pending": 1}
    assert model.cli("promote", "--reason", "ticket [red]7")[0] == 0
    assert "ticket [red]7" in model.cli("models")[1]
    assert "waits for approval" in model.cli("promote")[1]

    model.run(reader(2), manual)
    model.run(reader(3))
    assert "the champion has changed" in model.cli("promote")[1]
    assert model.run(reader(3, 1), {"mode": "off"}).decision == "off"
    assert model.aliases == {"pending": 2, "champion": 3}


def test_rollback_walks_back_and_the_next_run_does_not_undo_it(model, cli, workspace):
    for classes in (1, 2, 3):
        model.run(reader(classes))
    assert model.cli("rollback", "--reason", "complaints") == (
        0,
        f"Version 2 is the champion of {model.name}, in place of version 3.\n",
    )
    listed = json.loads(model.cli("models", "--json")[1])["versions"]
    assert [(x["decision"], x["reason"]) for x in listed[1:]] == [
        ("restored", "version 3 was rolled back"),
        ("rolled back", "complaints"),
    ]
    pair = (f"models:/{model.name}/2", f"models:/{model.name}/3")
    for version in pair:
        MlflowClient().set_tag(find_run(version).info.run_id, "slimgate.version", version)
    compared = json.loads(cli("compare", *pair, "--json", "--workspace", workspace.root)[1])
    assert [(compared[x]["decision"], compared[x]["aliases"]) for x in "ab"] == [
        ("restored", ["champion"]),
        ("rolled back", []),
    ]
    # The same result, and the same model with new timings.
    for outcome in (model.run(reader(3)), model.run(reader(3), speedup=2.2)):
        assert (outcome.champion, outcome.reason) == (2, "a person took this model out of service, as version 3")
    model.cli("rollback")
    assert model.aliases["champion"] == 1
    assert "no earlier champion" in model.cli("rollback")[1]


def test_a_rollback_outlasts_deleting_the_version_and_training_it_again(model):
    model.run(reader(1))
    model.run(reader(3), data_sha256="of December")
    model.cli("rollback", "--reason", "complaints")
    model.decide(2)
    assert "complaints" in MlflowClient().get_model_version(model.name, "2").tags["slimgate.reason"]
    MlflowClient().delete_model_version(model.name, "2")
    assert model.run(reader(3), data_sha256="of December").decision == "rejected"
    assert model.run(reader(3, 1), data_sha256="of December").decision == "pending"
    assert model.run(reader(3, 2), data_sha256="of January").decision == "promoted"


def test_a_rollback_passes_over_a_deleted_version(model):
    for classes in (1, 2, 3):
        model.run(reader(classes))
    MlflowClient().delete_model_version(model.name, "2")
    assert (model.cli("rollback")[0], model.aliases["champion"]) == (0, 1)


def test_without_labels_a_new_teacher_cannot_judge_its_own_student(model, images):
    model.run(reader(3))
    number = submit(model.name, reader(1), teacher_sha256="second")
    assert decide(model.name, number, reader(1), make_data(images / "red").train).decision == "incomparable"


def test_a_better_model_that_would_break_the_champions_index_does_not_replace_it(model, monkeypatch):
    task = type(reader(1).spec.task)
    monkeypatch.setattr(task, "fills_index", True)
    monkeypatch.setattr(task, "why_index_breaks", lambda *given: f"it loses over {given[-1]:g} points")
    model.run(reader(1))
    outcome = model.run(reader(3))
    assert outcome.decision == "incomparable"
    assert outcome.reason.endswith("would have to be rebuilt: it loses over 5 points")


def test_promote_keeps_the_limit_of_the_versions_own_recipe(model):
    submit(model.name, reader(3), settings={"promotion.max_drop": 0.5}, drop=1.0)
    assert "promotion.max_drop is 0.5" in model.cli("promote", 1)[1]


def test_a_failed_transfer_is_not_held_against_the_version(model, monkeypatch):
    def cut_off(*_, **__):
        raise ConnectionResetError("reset by peer")

    model.run(reader(3))
    monkeypatch.setattr("mlflow.artifacts.download_artifacts", cut_off)
    with pytest.raises(Fault, match="Cannot download"):
        model.run(reader(3))
    assert "slimgate.broken" not in MlflowClient().get_model_version(model.name, "1").tags


def test_a_move_in_mlflow_itself_enters_the_history(model):
    model.run(reader(1))
    model.run(reader(2))
    MlflowClient().set_registered_model_alias(model.name, "champion", "1")
    assert model.decide(2).decision == "rejected"
    assert "no earlier champion" in model.cli("rollback")[1]
    model.cli("promote", 2, "--force")
    moves = [(move.action, move.version) for move in Aliases(model.name).history()]
    assert moves == [("automatic", 1), ("automatic", 2), ("outside", 1), ("manual", 2)]


def test_a_champion_that_changes_during_the_contest_is_compared_too(model, monkeypatch):
    model.run(reader(1))
    slow, fast = (submit(model.name, reader(classes)) for classes in (2, 3))
    hold_contest = promotion.hold_contest

    def overtaken(*arguments):
        monkeypatch.setattr(promotion, "hold_contest", hold_contest)
        model.decide(fast)
        return hold_contest(*arguments)

    monkeypatch.setattr(promotion, "hold_contest", overtaken)
    assert model.decide(slow).decision == "rejected"
    assert model.aliases == {"champion": fast, "challenger": slow}


def test_the_lock_of_a_dead_process_is_taken_over(model, monkeypatch, messages):
    lock.create_model(model.name + lock.LOCK_SUFFIX, {"holder": "dead"})
    monkeypatch.setattr(lock, "_ABANDONED_SECONDS", 0.2)
    assert model.run(reader(3)).decision == "promoted"
    assert "taking the lock over" in messages.text
    assert not [x for x in MlflowClient().search_registered_models() if x.name.endswith(lock.LOCK_SUFFIX)]


def test_a_student_that_collapses_on_unlike_text_waits_for_a_person(model):
    outcome = model.run(reader(3), kept_on_unlike_text=0.2)
    assert (outcome.decision, "keeps only 20%" in outcome.reason) == ("pending", True)
    assert model.run(reader(2), kept_on_unlike_text=0.8).decision == "promoted"


def test_the_contest_leaves_out_the_samples_that_the_champion_was_made_with(model, images):
    reporting = make_data(images).train
    not_red = [place for place, sample in enumerate(reporting.samples) if sample.label != "red"]
    seen = reporting.model_copy(update={"fingerprints": [reporting.fingerprints[place] for place in not_red]})
    model.run(replace(reader(1), seen=seen_in([seen])))
    # On all samples the gain would be two thirds.
    assert model.run(reader(3)).contest.gain == 100
