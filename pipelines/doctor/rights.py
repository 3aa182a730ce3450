"""What a Kubernetes identity may do."""

from kubernetes import client

from slimgate.core.base.errors import Fault

# The Roles in k8s/base/rbac.yaml grant these.
OF_ORCHESTRATOR = {"batch/jobs": "create get list patch delete", "/pods": "get list"}
OF_SUBMITTER = {
    "batch/jobs": "create get list delete",
    "batch/cronjobs": "create patch delete",
    "/pods": "list",
    "/pods/log": "get",
}


def check_rights(api: client.ApiClient, namespace: str, rights: dict[str, str]) -> str:
    def allowed(resource: str, verb: str) -> bool:
        asked = dict(zip(("group", "resource", "subresource"), resource.split("/"), strict=False))
        review = {"spec": {"resourceAttributes": asked | {"namespace": namespace, "verb": verb}}}
        return bool(client.AuthorizationV1Api(api).create_self_subject_access_review(review).status.allowed)

    wanted = [(resource, verb) for resource, verbs in rights.items() for verb in verbs.split()]
    if missing := [f"{verb} {name.partition('/')[2]}" for name, verb in wanted if not allowed(name, verb)]:
        raise Fault(f"Not allowed in {namespace}: {', '.join(missing)}.")
    return f"all that are needed in {namespace}"
