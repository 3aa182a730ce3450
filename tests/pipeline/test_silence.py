"""Each way in which a run ends badly is told once, and listed with its cause."""

import json
import os
import signal
from types import SimpleNamespace

import pytest

from slimgate.core import Withheld
from slimgate.core.config.recipe import PromotionConfig
from slimgate.core.reports.contest import Promotion
from slimgate.pipelines.cli import run, runs
from slimgate.steps.alerts import WEBHOOK, alert_of, alerting_if_failed, post
from tests.pipeline.stubs import Webhook
from tests.shipped import make_report


@pytest.fixture
def webhook(monkeypatch):
    with Webhook() as webhook:
        monkeypatch.setenv(WEBHOOK, f"{webhook.url}/T01/secret-path")
        yield webhook


@pytest.mark.parametrize(
    ("decision", "told"), [("pending", True), ("incomparable", True), ("kept", False), ("rejected", False)]
)
def test_a_version_that_waits_is_told(webhook, decision, told):
    promotion = Promotion(decision=decision, reason="the mode is manual", champion=1)
    alert_of(make_report(registered_model="models:/pets/2", promotion=promotion), PromotionConfig(max_drop=100))
    assert webhook.take() == ["slimgate: models:/pets/2 waits for a person: the mode is manual."] * told


def test_a_failure_is_told_once_by_the_first_that_sees_it_and_without_secrets(webhook):
    with pytest.raises(RuntimeError), alerting_if_failed("The command"):
        try:
            with alerting_if_failed("The run"):
                raise OSError("No answer from http://me:hunter2@host")
        except OSError as error:
            raise RuntimeError("A step failed.") from error
    assert webhook.take() == ["slimgate: The run failed. No answer from http://me:***@host"]


def raising(error):
    def stop(*_):
        raise error

    return stop


@pytest.mark.parametrize(
    ("ending", "status", "told"),
    [
        (raising(Withheld("The timing is withheld.")), 75, "has no verdict yet. The timing is withheld."),
        (lambda *_: signal.raise_signal(signal.SIGTERM), 143, "failed. It was stopped by a signal."),
        (raising(KeyboardInterrupt()), 130, None),
    ],
)
def test_a_run_that_is_stopped(webhook, cli, monkeypatch, ending, status, told):
    monkeypatch.setattr(run, "read_recipe", ending)
    assert cli("run", "quickstart")[0] == status
    assert [message.endswith(told) for message in webhook.take()] == ([True] if told else [])


@pytest.mark.parametrize("command", [("run",), ("sweep", "--speedup", "2,3")])
def test_a_run_that_cannot_even_start_is_told(webhook, cli, command):
    assert cli(command[0], "absent.yaml", *command[1:])[0] == 2
    (message,) = webhook.take()
    assert "failed. absent.yaml is neither a recipe file" in message


def test_a_webhook_that_fails_is_a_warning_without_its_address(webhook, messages):
    webhook.trouble = lambda method, path: 500
    assert not post("It is done.")
    assert messages.messages == ["The webhook did not deliver this: slimgate: It is done. (status 500)"]


def test_what_the_users_code_prints_is_redacted(cli, monkeypatch):
    def talk(_):
        print("Logging in with", os.environ["SOME_TOKEN"])
        raise Withheld

    monkeypatch.setenv("SOME_TOKEN", "hunter2-token")
    monkeypatch.setattr(run, "read_recipe", talk)
    assert cli("run", "quickstart")[1] == "Logging in with ***\n"


@pytest.mark.parametrize(
    ("status", "labels", "cause"),
    [
        ("FAILED", {"error": "A disk is full:\nthat of the workspace."}, "A disk is full: that of the workspace."),
        ("FINISHED", {"verdict": "missed: it is 1.8× as fast", "decision": "rejected", "reason": "x"}, "it is 1.8× as"),
        ("FINISHED", {"verdict": "met", "decision": "pending", "reason": "the mode is manual"}, "the mode is manual"),
    ],
)
def test_runs_shows_the_cause(cli, monkeypatch, tmp_path, status, labels, cause):
    info = SimpleNamespace(run_id="a" * 32, run_name="2x", start_time=0, status=status)
    data = SimpleNamespace(tags={f"slimgate.{name}": value for name, value in labels.items()}, params={}, metrics={})
    monkeypatch.setattr(runs, "open_tracking", lambda _: None)
    monkeypatch.setattr("slimgate.steps.tracking.queries.our_runs", lambda _: [SimpleNamespace(info=info, data=data)])
    assert cause in cli("runs", "--workspace", tmp_path)[1]
    assert json.loads(cli("runs", "--json", "--workspace", tmp_path)[1])[0]["error"] == labels.get("error")
