"""The real pipeline as pods, under the shipped RBAC."""

import base64
import json
import signal
from importlib.util import find_spec

import pytest

from slimgate import core
from slimgate.steps.tracking.scores import scores_of
from tests.cluster.api import BATCH, CORE
from tests.cluster.servers import wait_for
from tests.cluster.team import by_step, finish, resumed_at, settings
from tests.pipeline.project import NEVER_CACHED, ran
from tests.pipeline.stubs import Hub, Webhook
from tests.support import write_images


def test_registering_mends_what_the_doctor_found_and_can_be_repeated(team):
    status, output = team.unregistered
    assert status == 1
    assert "FAILED  the pods' key" in output and "Run `slimgate register`" in output
    assert team.registration[0] == 0 and "Key:   new" in team.registration[1]
    assert team.register() == (0, team.registration[1].replace("new", "kept"))


@pytest.mark.skipif(find_spec("discord") is not None, reason="needs a machine without discord.py")
def test_an_alerter_whose_library_is_missing_is_refused_before_any_pod(team):
    """No stack is made with it. ZenML would send its token to the real service to check it."""
    team.add_alerter("forum", "discord", {"discord_token": "none"})
    status, output = team.call("register", "--on", team.write_profile("forum", alerter="forum"))
    assert (status, "list discord under image_adds" in output) == (2, True)
    status, output = team.call("register", "--on", team.write_profile("forum", alerter="forum", image_adds=["discord"]))
    assert (status, "needs its library on this machine too" in output) == (2, True), output


def diagnose(team, *arguments):
    status, output = team.call("doctor", "--json", *arguments, CUDA_VISIBLE_DEVICES="")
    return status, {x["subject"]: x for x in json.loads(output[output.index("[\n") :])}


def test_the_doctor_checks_from_pods_and_sees_through_a_gpu_in_name(team):
    status, findings = diagnose(team, "--on", "prod")
    failed = {subject for subject, finding in findings.items() if finding["state"] != "ok"}
    assert (status, failed) == (1, {"serving pod: GPU", "training pod: GPU"})
    assert findings.keys() >= {"your rights", *(f"other pod: {x}" for x in ("bucket", "rights", "MLflow's artifacts"))}


def test_the_doctor_explains_a_pod_without_a_node_and_a_user_without_rights(team):
    """Whether the other pods finish in so short a wait depends on the machine, so nothing is asked of them."""
    profile = team.write_profile("ill", training={"gpu": "NVIDIA-H100"})
    status, findings = diagnose(team, "--on", profile, "--wait", "10")
    assert status == 1
    assert "didn't match Pod's node affinity/selector" in findings["training pod"]["detail"]

    status, output = team.call("doctor", "--on", "prod", user="stranger")
    assert status == 1
    assert "Not allowed in slimgate: create jobs" in output


def test_gpu_steps_run_on_their_kind_of_gpu_and_the_others_take_none(team):
    nodes = {}
    for step, pods in by_step(team.first_run[1]).items():
        spec = pods[-1]["spec"]
        nodes.setdefault(spec["nodeName"], set()).add(step)
        on_gpu = spec["nodeName"] != "cpu-node"
        assert spec["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") == ("1" if on_gpu else None)
        assert any(volume.get("emptyDir", {}).get("medium") == "Memory" for volume in spec["volumes"]) == on_gpu
    assert nodes["cpu-node"] == {None, "load_teacher", "publish"}
    assert nodes["training-node"] == {"train_teacher", "kd_finetune"}
    assert nodes["serving-node"] >= {"fingerprint", "profile_latency", "lagrangian_train", "benchmark", "promote"}


def test_a_killed_and_an_evicted_pod_resume_from_the_bucket(team):
    _, pods, output = team.first_run
    assert {step for step, tries in by_step(pods).items() if len(tries) > 1} == {"lagrangian_train", "kd_finetune"}
    assert resumed_at(output, "search") > 0 and resumed_at(output, "finetune") > 0
    assert not team.checkpoints()


def test_no_pod_shows_a_secret_and_no_step_has_a_token_for_kubernetes(team):
    stored = team.api(f"{CORE}/secrets/slimgate-zenml").json()["data"]["ZENML_STORE_API_KEY"]
    for pod in team.first_run[1]:
        text, spec = json.dumps(pod), pod["spec"]
        assert base64.b64decode(stored).decode() not in text
        assert team.servers.keys["AWS_SECRET_ACCESS_KEY"] not in text
        ours = [x for x in spec["containers"][0]["env"] if x["name"].startswith("ZENML_STORE_")]
        assert ours == [{"name": "ZENML_STORE_URL", "value": team.profile["zenml"]["inside"]}]
        assert any("projected" in x for x in spec["volumes"]) == ("step_name" not in pod["metadata"]["labels"])


def test_the_result_is_in_out_and_champion_in_the_registry(team):
    report = team.first_run[0]
    champion = team.mlflow.get_model_version_by_alias("colours", "champion")
    assert report["registered_model"] == f"models:/colours/{champion.version}"
    assert champion.tags["slimgate.teacher"] == "models:/teacher/1"
    assert team.mlflow.get_run(report["mlflow_run_id"]).info.status == "FINISHED"
    parameters = sum(x.numel() for x in core.load(team.folder / "out").parameters())
    assert parameters == report["student"]["parameters"] < report["teacher"]["parameters"]


def test_a_second_run_is_cached_but_for_a_damaged_artifact(team):
    first = team.first_run[0]
    (record,) = (x for x in team.s3.objects.filter(Prefix="zenml/evaluate/") if x.key.endswith("record.json"))
    record.put(Body=b"{}")
    before = len(team.nodes.pods)
    report = team.run()
    assert ran(report) == {"evaluate"}
    assert by_step(team.nodes.pods[before:]).keys() == {None, "evaluate", *NEVER_CACHED}
    assert report["registered_model"] == first["registered_model"]


def set_variables(team, **change):
    team.api(f"{CORE}/secrets/slimgate-credentials", "PATCH", change, "application/merge-patch+json")


def test_bad_input_in_a_pod_is_exit_2_after_one_try_and_one_alert(team):
    before = len(team.nodes.pods)
    with Webhook() as webhook:
        set_variables(team, stringData={"SLIMGATE_ALERT_WEBHOOK": webhook.url})
        try:
            status, output = team.call("run", "--on", "prod", *settings(**{"data.path": "s3://slimgate/colors"}))
        finally:
            set_variables(team, data={"SLIMGATE_ALERT_WEBHOOK": None})
    (alert,) = webhook.take()
    assert alert.endswith("failed. Cannot read s3://slimgate/colors: nothing lies there.")
    assert status == 2
    assert output.splitlines()[-1] == "slimgate: error: Cannot read s3://slimgate/colors: nothing lies there."
    assert len(by_step(team.nodes.pods[before:])["fingerprint"]) == 1
    run = team.runs()[0]
    assert (run.info.status, "nothing lies there" in run.data.tags["slimgate.error"]) == ("FAILED", True)


def test_a_step_that_meets_an_outage_is_tried_again(team):
    """The Hub fails for the first pod, and tells the second that it has no such model."""

    def tries():
        return len(by_step(team.nodes.pods[before:]).get("fingerprint", ()))

    before = len(team.nodes.pods)
    with Hub() as hub:
        hub.trouble = lambda method, path: 507 if tries() < 2 else None  # The client itself would wait after a 503.
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        set_variables(team, stringData=variables)
        try:
            status, output = team.call("run", "--on", "prod", *settings(**{"model.id": "team/other"}))
        finally:
            set_variables(team, data=dict.fromkeys(variables))
    assert "fingerprint failed: Cannot download config.json of team/other: the server answers 507" in output
    assert (tries(), status) == (2, 2)
    assert "team/other: 404" in output.splitlines()[-1], output


def test_an_image_that_cannot_be_pulled_is_exit_1(team):
    status, output = team.call("run", "--on", team.write_profile("typo", image="slimgate:tset"), *settings())
    assert (status, "ErrImagePull" in output.splitlines()[-1]) == (1, True)


def test_a_signal_stops_the_run_and_its_pods(team):
    before, process = len(team.nodes.pods), team.start("run", "--on", "prod", *settings())
    wait_for("a step", lambda: "fingerprint" in by_step(team.nodes.pods[before:]))
    process.send_signal(signal.SIGTERM)
    assert finish(process)[0] == 143
    label = f"run_id={team.nodes.pods[-1]['metadata']['labels']['run_id']}"
    wait_for("the pods to go", lambda: not team.api.items(f"{CORE}/pods", labelSelector=label))
    assert team.runs()[0].info.status == "KILLED"


def test_a_refused_schedule_leaves_nothing(team):
    """The next test takes the same name."""
    status, output = team.call("schedule", "create", "often", "--on", "prod", "--cron", "0 25 * * *", *settings())
    assert (status, "above maximum" in output) == (2, True)


def test_a_tick_picks_up_new_data_and_a_new_teacher_and_deleting_leaves_nothing(team, tmp_path):
    assert team.first_run
    team.s3.upload_file(str(write_images(tmp_path, count=1, seed=2) / "red/0.png"), "colours/val/red/new.png")
    team.register_teacher()
    secrets, before = len(team.api.items(f"{CORE}/secrets")), len(team.nodes.pods)
    status, output = team.call("schedule", "create", "often", "--on", "prod", "--cron", "* * * * *", *settings())
    assert status == 0, output
    status, output = team.call("schedule", "create", "often", "--on", "prod", "--cron", "0 2 * * *", *settings())
    assert (status, "exists" in output) == (2, True)
    (cron,) = team.api.items(f"{BATCH}/cronjobs")
    assert (cron["spec"]["concurrencyPolicy"], cron["spec"]["timeZone"]) == ("Forbid", "Etc/UTC")

    wait_for("a second tick", lambda: len(by_step(team.nodes.pods[before:]).get("fingerprint", ())) == 2, 400)
    assert team.call("schedule", "delete", "often", "--on", "prod")[0] == 0
    second, first = team.runs()[:2]
    assert (first.info.status, first.data.tags["slimgate.teacher"]) == ("FINISHED", "models:/teacher/2")
    # The new teacher has the same weights, so the champion is scored on the new photo and stays.
    assert first.data.tags["slimgate.decision"] == "kept"
    assert first.data.tags["slimgate.version"] == team.first_run[0]["registered_model"]
    assert len(scores_of(team.mlflow.get_model_version_by_alias("colours", "champion"))) == 2
    assert first.info.run_name != second.info.run_name and first.info.run_name.startswith("often-")

    ticks = {pod["metadata"]["labels"]["job-name"] for pod in team.nodes.pods[before:]}
    wait_for("its Jobs to go", lambda: not ticks & {x["metadata"]["name"] for x in team.api.items(f"{BATCH}/jobs")})
    assert not team.api.items(f"{BATCH}/cronjobs")
    assert len(team.api.items(f"{CORE}/secrets")) == secrets
    assert json.loads(team.call("schedule", "list", "--on", "prod", "--json")[1]) == []
