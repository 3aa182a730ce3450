import re
from pathlib import Path

import pytest
import torch
import yaml

from slimgate.core import InputError
from slimgate.core.base.errors import Fault
from slimgate.core.config.settings import recipe_keys, validate
from slimgate.pipelines import load_recipe
from slimgate.pipelines.cluster.deployment import Deployment, load_deployment
from slimgate.pipelines.cluster.placement import check_fit, place, pod_settings
from slimgate.pipelines.cluster.pod import require_gpus

PROFILE = {"image": "slimgate:1", "bucket": "s3://models", "zenml": "http://zenml", "mlflow": "http://mlflow"}
CPU_SERVING = {"serving": {"selector": {"type": "c7i"}}, "training": {"gpu": "A100"}}


def placed(step, profile, **settings):
    deployment = validate(Deployment, PROFILE | profile)
    pod = pod_settings(deployment, place(step, load_recipe("quickstart", settings), deployment))
    return pod["resources"]["limits"].get("nvidia.com/gpu"), list(pod["node_selectors"].values())


def test_a_model_for_cpus_is_timed_and_quantized_on_them_and_distilled_on_gpus():
    for step in ("fingerprint", "profile_latency", "lagrangian_train", "export_onnx", "benchmark_pruned", "promote"):
        assert placed(step, CPU_SERVING) == (None, ["c7i"])
    assert placed("kd_finetune", CPU_SERVING, **{"finetune.gpus": 4}) == ("4", ["A100"])
    assert placed("lagrangian_train", CPU_SERVING, **{"probes.enabled": False, "search.gpus": 2}) == ("2", ["A100"])
    assert placed("kd_finetune", CPU_SERVING, device="cpu") == (None, [])
    assert placed("kd_finetune", {"serving": {"gpu": "any"}}) == ("1", [])
    with pytest.raises(InputError, match="gives its nodes no `gpu`"):
        placed("lagrangian_train", CPU_SERVING, **{"search.gpus": 2})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workload.device": "cuda"}, "needs serving.gpu"),
        ({"device": "cuda"}, "Use the device auto"),
        ({"workload.threads": 4}, "serving.cpu is 3"),
        ({"data.path": "photos"}, "pods cannot read"),
        ({"data.path": "/data/../photos"}, "the data volume at /data"),
        ({"model.id": "/home/me/model"}, "model.id is /home/me/model"),
        ({"reporting_sets.legal.path": "/home/me/legal"}, "reporting_sets.legal.path is /home/me/legal"),
        ({"data.args.api_key": "hunter2-for-a-pod"}, "data.args.api_key holds a secret"),
    ],
)
def test_what_would_fail_in_a_pod_is_refused(settings, message):
    deployment = validate(Deployment, PROFILE | CPU_SERVING | {"data": {"claim": "data", "path": "/data"}})
    check_fit(load_recipe("quickstart", {"data.path": "/data/photos", "data.args.api_key": "${KEY}"}), deployment)
    with pytest.raises(InputError, match=message):
        check_fit(load_recipe("quickstart", settings), deployment)


def test_tensorrt_is_refused_unless_the_image_is_said_to_have_it():
    recipe = load_recipe("quickstart", {"workload.device": "cuda", "workload.tensorrt": True})
    profile = PROFILE | {"serving": {"gpu": "any"}}
    with pytest.raises(InputError, match="list tensorrt under image_adds"):
        check_fit(recipe, validate(Deployment, profile))
    check_fit(recipe, validate(Deployment, profile | {"image_adds": ["tensorrt"]}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"serving": {"gpus": "L4"}}, "did you mean serving.gpu?"),
        ({"serving": {"memory": 16}}, "serving.memory"),
        ({"serving": {"cpu": 8, "per_rank": {"cpu": 4}}}, "but not both"),
        ({"bucket": "models"}, "bucket"),
        ({"mlflow": "https://me:secret@mlflow"}, "would show its password"),
        ({"image": None}, "image"),
    ],
)
def test_a_bad_profile_names_its_file_and_key(tmp_path, changes, message):
    (tmp_path / "prod.yaml").write_text(yaml.safe_dump(PROFILE | changes))
    with pytest.raises(InputError, match=rf"prod\.yaml: .*{re.escape(message)}"):
        load_deployment(str(tmp_path / "prod"))


def test_a_pod_whose_gpus_do_not_work_does_not_train_on_its_cpu():
    with pytest.raises(Fault, match="cannot use them"):
        require_gpus(torch.cuda.device_count() + 1)


def test_the_reference_lists_every_key():
    page = (Path(__file__).parents[2] / "docs" / "cluster.md").read_text(encoding="utf-8")
    words = set(re.findall(r"`(\w+)`", page))
    assert {word for key in recipe_keys(Deployment) for word in key.split(".")} <= words


def size(step, profile, **settings):
    deployment = validate(Deployment, PROFILE | profile)
    pod = pod_settings(deployment, place(step, load_recipe("quickstart", settings), deployment))
    limits = pod["resources"]["limits"]
    assert pod["resources"]["requests"] == limits
    threads = next(x["value"] for x in pod["env"] if x["name"] == "OMP_NUM_THREADS")
    return limits["cpu"], limits["memory"], pod["volumes"][-1]["emptyDir"].get("sizeLimit"), threads


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("24", "96Gi", "16Gi", "24")),
        ({"per_rank": {"cpu": 1.5, "memory": "0.1T", "shared_memory": "500Mi"}}, ("12", "0.8T", "4000Mi", "12")),
        ({"cpu": 16, "memory": "64Gi", "shared_memory": "4Gi"}, ("16", "64Gi", "4Gi", "16")),
        ({"cpu": 3, "per_rank": {"memory": "20Gi"}}, ("3", "160Gi", "16Gi", "3")),
    ],
)
def test_a_pod_grows_with_its_ranks_but_for_what_is_given_for_the_whole_pod(given, expected):
    profile = {"training": {"gpu": "A100"} | given}
    assert size("kd_finetune", profile, **{"finetune.gpus": 8}) == expected
    assert size("kd_finetune", profile, **{"finetune.gpus": 8, "device": "cpu"}) == expected


def test_the_steps_with_one_rank_stay_small():
    ranks = {"finetune.gpus": 8, "search.gpus": 2}
    profile = {"serving": {"gpu": "any"}}
    assert size("lagrangian_train", profile, **ranks) == ("6", "24Gi", "4Gi", "6")
    assert size("export_onnx", profile, **ranks) == ("3", "12Gi", "2Gi", "3")
    assert size("publish", profile, **ranks) == ("1", "8Gi", None, "1")
