"""A deployment profile: all that differs between a laptop and a cluster. docs/cluster.md explains each key."""

from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from slimgate.core.base.errors import InputError
from slimgate.core.config.section import Section
from slimgate.core.config.settings import validate
from slimgate.pipelines.recipes import read_yaml

Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
Bytes = Annotated[str, Field(pattern=r"^\d+(\.\d+)?[MGT]i?$")]
Url = Annotated[str, Field(pattern=r"^https?://[^\s/]+\S*$")]

# What k8s/base defines, and what the operator and `slimgate register` add to the namespace.
ORCHESTRATOR_ACCOUNT, STEP_ACCOUNT = "slimgate-orchestrator", "slimgate-step"
CREDENTIALS_SECRET, ZENML_SECRET, ZENML_KEY = "slimgate-credentials", "slimgate-zenml", "ZENML_STORE_API_KEY"
GPU = "nvidia.com/gpu"


class Server(Section):
    inside: Url  # Pods reach it at this address.
    outside: Url  # As the command line does.

    @model_validator(mode="before")
    @classmethod
    def _one_address_serves_both(cls, value: Any) -> Any:
        return {"inside": value, "outside": value} if isinstance(value, str) else value


class Toleration(Section):
    key: str
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class PodSize(Section):
    cpu: PositiveFloat = 3
    memory: Bytes = "12Gi"
    shared_memory: Bytes = "2Gi"


class Pool(Section):
    selector: dict[str, str] = {}
    tolerations: list[Toleration] = []


class LightPool(Pool):
    cpu: PositiveFloat = 1
    memory: Bytes = "8Gi"

    def size(self, ranks: int) -> PodSize:
        return PodSize(cpu=self.cpu, memory=self.memory)


class WorkPool(PodSize, Pool):
    """An amount of its own, if the profile gives it, is that of the whole pod however many ranks that has."""

    gpu: str | None = None
    per_rank: PodSize = PodSize()

    @model_validator(mode="after")
    def _an_amount_is_given_once(self) -> Self:
        if twice := [key for key in self.per_rank.changed() if key in self.model_fields_set]:
            raise ValueError(f"give {twice[0]} for the whole pod, or per_rank.{twice[0]}, but not both")
        return self

    def size(self, ranks: int) -> PodSize:
        each = self.per_rank
        grown = {key: _times(getattr(each, key), ranks) for key in ("memory", "shared_memory")}
        given = self.model_dump(include=self.model_fields_set & PodSize.model_fields.keys())
        return PodSize.model_validate(grown | {"cpu": each.cpu * ranks} | given)


def _times(amount: str, factor: int) -> str:
    number = amount.rstrip("MGTi")
    return f"{Decimal(number) * factor:f}{amount.removeprefix(number)}"


class Volume(Section):
    claim: Name
    path: str = Field(pattern=r"^(/[^/]+)+$")


class Deployment(Section):
    image: str = Field(pattern=r"^\S+$")
    image_adds: list[str] = []
    namespace: Name = "slimgate"
    context: str | None = None
    bucket: str = Field(pattern=r"^s3://[^/\s]+\S*$")
    s3_endpoint: Url | None = None
    zenml: Server
    mlflow: Server
    kubeflow: Url | None = None
    kubeflow_account: Name | None = None
    serving: WorkPool = WorkPool()
    training: WorkPool | None = None
    other: LightPool = LightPool()
    gpu_label: str = "nvidia.com/gpu.product"
    data: Volume | None = None
    cache: Volume | None = None
    pull_secrets: list[Name] = []
    retries: NonNegativeInt = 3
    alerter: str | None = None

    @model_validator(mode="after")
    def _addresses_hold_no_password(self) -> Self:
        addresses = (self.s3_endpoint, self.kubeflow, *dict(self.zenml).values(), *dict(self.mlflow).values())
        if any("@" in address.split("/")[2] for address in addresses if address):
            raise ValueError(f"an address would show its password in every pod; put it in {CREDENTIALS_SECRET}")
        return self

    @model_validator(mode="after")
    def _an_account_goes_with_kubeflow(self) -> Self:
        if bool(self.kubeflow) != bool(self.kubeflow_account):
            raise ValueError(
                "kubeflow and kubeflow_account go together; the usual one is pipeline-runner or default-editor"
            )
        return self


def require_in_image(deployment: Deployment, part: str, needed_by: str) -> None:
    """Refuses a run that needs a part which k8s/Dockerfile leaves out, unless the profile's image adds it."""
    if part not in deployment.image_adds:
        raise InputError(
            f"{needed_by} needs {part}, which slimgate's image lacks. Build an image on top of that one which has it, "
            f"and list {part} under image_adds in the profile."
        )


def load_deployment(name: str) -> Deployment:
    """`name` is a YAML file, with or without its suffix."""
    files = (Path(name + suffix).expanduser() for suffix in ("", ".yaml", ".yml"))
    path = next((path for path in files if path.is_file()), None)
    if path is None:
        raise InputError(f"There is no profile {name}. Each folder in slimgate's k8s/overlays has one to copy.")
    values = read_yaml(path)
    try:
        return validate(Deployment, values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
