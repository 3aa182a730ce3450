"""A sweep on a real MLflow server, seen through a real browser."""

import json
import shutil
from contextlib import ExitStack

import pytest

from slimgate.core import InputError
from slimgate.core.models.scores import ClassLoss
from slimgate.core.reports.report_page import render_report
from slimgate.pipelines.saved_view import view_path
from slimgate.pipelines.sweep import _check_own_files
from slimgate.pipelines.sweep_plot import frontier
from tests.pipeline.browser import open_page
from tests.pipeline.project import Project, files_holding, free_port, mlflow_server, ran
from tests.pipeline.stubs import Webhook
from tests.shipped import make_report

pytestmark = pytest.mark.slow

PASSWORD = "hunter2-of-the-server"
SWEEP = ("sweep", "--speedup", "1.2,1.4,1.6,500")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The server goes down in the first attempt at the sweep, and is back for the second."""
    project = Project(tmp_path_factory.mktemp("sweep"), "vit")
    store, port = tmp_path_factory.mktemp("server"), free_port()
    project.environment |= {
        "MLFLOW_TRACKING_URI": f"http://me:{PASSWORD}@127.0.0.1:{port}",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    }
    project.store = store
    with ExitStack() as server, Webhook() as webhook:
        project.environment["SLIMGATE_ALERT_WEBHOOK"] = webhook.url
        server.enter_context(mlflow_server(store, port))
        with project.start(project.command(action=SWEEP)) as process:
            assert any(line.startswith("Distilling") for line in process.stdout)
            server.close()
            project.outage = process.stdout.read(), process.wait()
        project.alerts = webhook.take()
        del project.environment["SLIMGATE_ALERT_WEBHOOK"]
    with mlflow_server(store, port):
        project.status = project.call(project.command(action=SWEEP))
        project.summary = json.loads((project.folder / "out" / "sweep.json").read_text())
        yield project


def reports(project):
    folders = [project.folder / "out" / run["folder"] for run in project.summary["runs"][:3]]
    return [json.loads((folder / "report.json").read_text()) for folder in folders]


def test_a_lost_server_is_named_and_loses_no_finished_step(project):
    output, status = project.outage
    assert status == 1
    assert output.splitlines()[-1].startswith(
        f"slimgate: error: Cannot use the MLflow server at http://{project.uri.partition('@')[2]} (Connection refused)"
    )
    assert "Traceback" not in output
    assert ran(reports(project)[0]) == set()
    assert [run.info.status for run in project.runs()[:2]] == ["FAILED", "FAILED"]
    assert not (project.folder / ".slimgate" / "mlflow.db").exists()


def test_a_lost_server_is_told_once_and_its_password_is_nowhere(project):
    (alert,) = project.alerts
    assert "failed. Cannot use the MLflow server" in alert
    assert PASSWORD not in alert + project.outage[0] + project.output
    assert files_holding(PASSWORD, project.folder, project.store) == []


def test_a_plot_that_the_user_has_put_in_place_of_the_sweeps_stays(project, tmp_path):
    out = shutil.copytree(project.folder / "out", tmp_path / "out")
    _check_own_files(out)
    (out / "sweep.png").write_text("mine")
    with pytest.raises(InputError, match=r"sweep\.png is not from slimgate"):
        _check_own_files(out)


def test_shared_steps_run_once_and_a_refused_run_stops_no_other(project):
    for report in reports(project)[1:]:
        assert "kd_finetune" in ran(report)
        assert not {"load_teacher", "train_teacher", "survey_precisions", "profile_latency"} & ran(report)
    assert project.status == 2
    assert "out of reach" in project.summary["runs"][3]["error"]


def test_the_runs_sit_under_one_parent_and_move_no_alias(project, cli, monkeypatch):
    parent, *children = project.runs()[2:]
    assert [x.data.tags["mlflow.parentRunId"] for x in children] == [project.summary["mlflow_run_id"]] * 4
    assert [x.info.status for x in (parent, *children)] == ["FINISHED"] * 4 + ["FAILED"]

    monkeypatch.setenv("MLFLOW_TRACKING_URI", project.uri)
    monkeypatch.chdir(project.folder / "home")
    (listed,) = json.loads(cli("models", "--json")[1])
    assert (len(listed["versions"]), listed["aliases"]) == (3, {})
    assert cli("promote", "colours", 2, "--force")[0] == 0
    assert project.mlflow.get_model_version_by_alias("colours", "champion").version == "2"


def test_the_ui_shows_the_sweep_its_plot_and_a_report(project):
    address = project.uri.replace(f"me:{PASSWORD}@", "")  # A browser's scripts may not fetch from one with a password.
    runs, parent = f"{address}/#/experiments/1/runs", project.summary["mlflow_run_id"]
    with open_page() as page:
        page.goto(f"{address}/{view_path('1')}")
        row = page.get_by_role("row").filter(has=page.locator(f"a[href*='{parent}']"))
        row.get_by_role("button").first.click()
        for target in ("1.2x", "1.4x", "1.6x"):
            page.get_by_role("link", name=f"{target} fp32 vit_tiny_patch16_224").wait_for()
        page.get_by_role("columnheader", name="student.accuracy").first.wait_for()
        page.get_by_text(f"top-1 {reports(project)[0]['student']['accuracy']:.1%} at").first.wait_for()

        page.goto(f"{runs}/{parent}/artifacts/sweep.png")
        page.wait_for_function("[...document.images].some(image => image.naturalWidth == 1040)")

        report = reports(project)[1]
        page.goto(f"{runs}/{report['mlflow_run_id']}/artifacts/report.html")
        shown = page.frame_locator("iframe")
        assert f"{report['speedup']:.2f}×" in shown.locator("h1").inner_text()
        assert shown.locator("#kept tbody tr").count() == len(report["kept"])
        assert shown.locator("#stages tbody th").all_inner_texts() == list(report["stages"])


def test_the_report_fetches_nothing_and_shows_names_as_text(tmp_path):
    name = "<img src=x onerror=alert(1)> & 'é'"
    report = make_report(class_losses=[ClassLoss(name=name, samples=40, teacher=1, student=0.5)])
    (tmp_path / "report.html").write_text(render_report(report), encoding="utf-8")
    with open_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert page.locator("#classes tbody th").inner_text() == name
        assert page.locator("#latency rect").count() == 6
        assert len(requests) == 1


@pytest.mark.parametrize(("less_is_better", "best"), [(False, [(1, 70), (2, 80), (4, 81)]), (True, [(1, 60), (3, 50)])])
def test_the_frontier_leaves_out_what_is_both_slower_and_worse(less_is_better, best):
    assert frontier([(4, 81), (1, 60), (2, 80), (3, 50), (1, 70), (5, 81)], less_is_better) == best
