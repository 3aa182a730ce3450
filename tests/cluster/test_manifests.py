import pytest

from slimgate.pipelines.cluster.deployment import load_deployment
from tests.cluster.api import OVERLAYS, render

pytestmark = pytest.mark.parametrize("overlay", sorted(path.name for path in OVERLAYS.iterdir()))


def test_an_overlay_passes_the_strict_dry_run_with_no_warning(api, overlay):
    # Objects need their namespace even for a dry run. Its labels have the pods' security checked.
    namespace = render("own-servers")[0]
    for name in ("slimgate", "kubeflow"):
        api.apply(namespace | {"metadata": namespace["metadata"] | {"name": name}})
    manifests = render(overlay)
    for manifest in manifests:
        assert "Warning" not in api.apply(manifest, dryRun="All").headers, manifest
    assert api.apply(manifests[-1] | {"specs": {}}, dryRun="All", allow=(400, 500)).status_code != 200


def test_an_overlay_holds_no_secret_opens_no_port_and_fits_its_profile(overlay):
    manifests, profile = render(overlay), load_deployment(str(OVERLAYS / overlay / "profile"))

    def of(kind):
        return {found["metadata"]["name"]: found for found in manifests if found["kind"] == kind}

    assert not of("Secret") and not of("Ingress")
    assert all("type" not in service["spec"] for service in of("Service").values())
    for deployment in of("Deployment").values():
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        assert container.keys() >= {"startupProbe", "readinessProbe", "livenessProbe", "resources"}
        assert ":" in container["image"]
        assert all("valueFrom" in x for x in container["env"] if "PASSWORD" in x["name"] or "KEY" in x["name"])

    assert {found["metadata"].get("namespace") for found in manifests} - {None} == {profile.namespace}
    assert {profile.data.claim, profile.cache.claim} <= of("PersistentVolumeClaim").keys()
    served = {f"http://{name}:{service['spec']['ports'][0]['port']}" for name, service in of("Service").items()}
    assert not served or {profile.zenml.inside, profile.mlflow.inside, profile.s3_endpoint} - {None} <= served
    for name, storage in of("ConfigMap").items():
        if name.startswith("slimgate-storage"):
            assert storage["data"]["MLFLOW_ARTIFACTS_DESTINATION"] == f"{profile.bucket}/mlflow"
            assert storage["data"].get("AWS_ENDPOINT_URL") == profile.s3_endpoint
