"""The real KFP client and compiler, against a stub of the back end."""

import json

import yaml

from tests.cluster.kubeflow import pod_of
from tests.cluster.team import by_step, settings
from tests.pipeline.project import ran


def test_the_ir_has_gpus_memory_and_placement_and_no_secret_and_runs(team):
    training = team.profile["training"] | {"memory": "7.5Gi"}
    profile = team.write_profile(
        "halves", kubeflow=team.kubeflow.url, kubeflow_account="slimgate-step", training=training
    )
    status, output = team.call("compile", "--on", profile, *settings(**{"finetune.gpus": 2}))
    assert status == 0, output
    text = (team.folder / "pipeline.yaml").read_text()
    spec = dict(zip(("pipeline_spec", "platform_spec"), yaml.safe_load_all(text), strict=True))
    tasks = spec["pipeline_spec"]["root"]["dag"]["tasks"]
    assert {"export-pruned", "benchmark-pruned"} <= set(tasks["kd-finetune"]["dependentTasks"])
    assert not any(task["cachingOptions"] for task in tasks.values())
    retries = {"maxRetryCount": 3, "backoffDuration": "10s", "backoffFactor": 2, "backoffMaxDuration": "1209600s"}
    assert tasks["kd-finetune"]["retryPolicy"] == retries

    tuning, publishing = pod_of(spec, "kd-finetune"), pod_of(spec, "publish")
    assert tuning["containers"][0]["resources"]["limits"] == {"cpu": "1", "memory": "7680Mi", "nvidia.com/gpu": "2"}
    assert tuning["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-A100"}
    assert tuning["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    assert "/dev/shm" in json.dumps(tuning)
    assert "nvidia" not in json.dumps(publishing)
    assert "ZENKEY" not in text and "API_TOKEN" not in text
    team.kubeflow.begin(spec)


def test_a_run_reaches_its_end_and_shares_the_cache(team):
    """From the volume, which holds the same images as the bucket did."""
    first, before = team.first_run[0], len(team.nodes.pods)
    report = team.run("kubeflow", **{"data.path": str(team.folder / "volume" / "colours")})
    assert ran(report) == set()
    assert report["registered_model"] == first["registered_model"]
    assert by_step(team.nodes.pods[before:])["kd_finetune"][0]["spec"]["nodeName"] == "training-node"


def test_bad_input_is_not_tried_again_and_a_refused_run_is_a_failure(team):
    before = len(team.nodes.pods)
    status, output = team.call("run", "--on", "kubeflow", *settings(**{"model.id": "models:/teacher@none"}))
    assert (status, output.splitlines()[-1]) == (2, "slimgate: error: No version of teacher has the alias none.")
    run = list(team.kubeflow.runs.values())[-1]
    assert run["state"] == "CANCELED" and len(team.nodes.pods) == before + 1
    # No command line follows a recurring run, so there the pod does start again.
    assert not team.kubeflow.run_task(run, team.kubeflow.specs[run["run_id"]], "fingerprint")
    assert team.nodes.log(team.nodes.pods[-1]["metadata"]["name"]).strip().startswith("fingerprint is not tried again")

    team.kubeflow.refusing = True
    status, output = team.call("run", "--on", "kubeflow", *settings())
    team.kubeflow.refusing = False
    assert (status, "not a member" in output.splitlines()[-1]) == (1, True)


def test_each_tick_of_a_recurring_run_is_a_run_of_its_own(team):
    status, output = team.call("schedule", "create", "daily", "--on", "kubeflow", "--cron", "30 2 * * *", *settings())
    assert status == 0, output
    (recurring,) = team.kubeflow.recurring.values()
    assert recurring["trigger"]["cron_schedule"]["cron"] == "0 30 2 * * *"
    assert (int(recurring["max_concurrency"]), recurring["no_catchup"]) == (1, True)
    assert recurring["service_account"] == "slimgate-step"
    ticks = [team.kubeflow.begin(recurring["pipeline_spec"]) for _ in range(2)]
    (listed,) = json.loads(team.call("schedule", "list", "--on", "kubeflow", "--json")[1])
    assert (listed["name"], listed["runs"], listed["last_status"]) == ("daily", 2, "running")

    assert team.call("schedule", "delete", "daily", "--on", "kubeflow")[0] == 0
    assert not team.kubeflow.recurring
    assert [tick["state"] for tick in ticks] == ["CANCELED"] * 2
    assert [run.info.status for run in team.runs()[:2]] == ["KILLED"] * 2
