"""Register a version under hashes that hold for good, and prove that a registered one works."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import yaml
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from pydantic_core import to_json

from slimgate.core.base.errors import Fault
from slimgate.core.base.figures import in_ms
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.plugins import LLAMA_CPP
from slimgate.core.base.progress import log
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Recipe
from slimgate.core.models.bundle import Bundle, Stored
from slimgate.core.pruning.known import FINDINGS, Findings
from slimgate.core.reports.output import read_report
from slimgate.core.reports.report import Report
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.serving.boxes import CORNERS
from slimgate.steps.faults import explain_outage, without_credentials
from slimgate.steps.tracking import scores, tags
from slimgate.steps.tracking.lock import create_model, registry_lock
from slimgate.steps.tracking.packaging import read_policy, save_package
from slimgate.steps.tracking.queries import versions_of

_NOT_FOUND = re.compile(r"No such (artifact|file)|404 Client Error|RESOURCE_DOES_NOT_EXIST")
_FIRST_KEYS = yaml.safe_load(Path(__file__).with_name("first_keys.yaml").read_bytes())
_OF_THE_RUN = {"steps", "step_seconds", "origin", "start"}  # These differ between two runs with the same result.
_NOT_INPUTS: dict[str, Any] = {"model": {"id"}, "data": {"path", "workers"}} | dict.fromkeys(
    ("benchmark", "tracking", "promotion"), True
)


class BrokenVersion(Fault):
    pass


def model_name(recipe: Recipe) -> str:
    if recipe.tracking.model_name:
        return recipe.tracking.model_name
    # The versions of one registered teacher lead to versions of one model.
    teacher = Path(re.sub(r"^(models:/[^/]+)/\d+$", r"\1", recipe.model.id)).name
    return re.sub(r"[^\w.-]+", "-", f"{teacher}-{Path(recipe.data.path).name}")


def register(
    run_id: str,
    name: str,
    shipped: Bundle,
    report: Report,
    recipe: Recipe,
    lineage: dict[str, str],
    findings: Findings | None = None,
) -> int:
    """A result that is registered already, and intact, gets no second version."""
    client, bundle = MlflowClient(), hash_bundle(shipped)
    result = hash_parts([bundle, report.model_dump_json(exclude=_OF_THE_RUN)])

    def same() -> list[ModelVersion]:
        return [found for found in versions_of(name, tags.RESULT, result) if tags.BROKEN not in found.tags]

    version = next(filter(is_intact, same()), None)
    if version is None:
        model_id = _upload(run_id, name, shipped, report, recipe, findings)
        create_model(name)
        inputs = hash_inputs(lineage[tags.TEACHER], lineage[tags.DATA], recipe)
        labels = lineage | {tags.RESULT: result, tags.BUNDLE: bundle, tags.INPUTS: inputs, tags.DATA_RULES: "2"}
        labels |= scores.as_tag(scores.score_of(report, lineage, report.broken_limits(recipe.promotion)))
        with registry_lock(name):
            version = next(iter(same()), None) or client.create_model_version(
                name, f"models:/{model_id}", run_id, labels, description=_describe(report), model_id=model_id
            )
    client.log_outputs(run_id, [LoggedModelOutput(str(version.source).removeprefix("models:/"), step=0)])
    return int(version.version)


@contextmanager
def downloaded(version: ModelVersion) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = Path(mlflow.artifacts.download_artifacts(uri_of(version), dst_path=folder))
        except (MlflowException, OSError) as error:
            # A transfer that fails says nothing about the version.
            if _NOT_FOUND.search(str(error)):
                raise BrokenVersion(f"{uri_of(version)} does not work: its files are gone.") from error
            raise Fault(f"Cannot download {uri_of(version)}: {without_credentials(str(error))}") from error
        with _blaming(version):
            # Not the report: a version serves, is contested and is returned to without it.
            if tags.BUNDLE in version.tags:
                Stored.open(path)
                read_policy(path)
        yield path


@contextmanager
def proven(version: ModelVersion, on_its_provider: bool = True) -> Iterator[Path]:
    """The version's files, once they have loaded as a client loads them and have predicted."""
    with downloaded(version) as folder:
        ours = tags.BUNDLE in version.tags
        with _blaming(version):
            flavors = Model.load(folder).flavors
        name = flavors.get("gguf", flavors.get("onnx", {})).get("runtime")
        if name in ("openvino", LLAMA_CPP) and not (runtime := find_runtime(name)).is_installed():
            raise Fault(f"{uri_of(version)} is for {name}, so it needs slimgate's `{runtime.extra}` extra here.")
        with _blaming(version):
            model = mlflow.pyfunc.load_model(str(folder))
            _predict(model, ours)
        # That is a lack of this machine, and no fault of the version.
        if ours and on_its_provider and "onnx" in flavors:
            declared = flavors["onnx"]["providers"][0]
            if declared != model.get_raw_model().get_providers()[0]:
                raise Fault(f"{uri_of(version)} is for {declared}, so only a machine that has it can vouch for it.")
        del model
        yield folder


def _predict(model: Any, ours: bool) -> None:
    if model.input_example is None and not ours:
        return
    output = model.predict(model.input_example)
    if ours:
        labels, logits = model.metadata.metadata["labels"], next(iter(output.values()))
        rules = model.metadata.metadata["preprocessing"]
        if "resize" in rules:  # A detector's scores follow a box, and a segmenter has its classes first.
            logits = logits[..., CORNERS:] if rules["objects"] else logits.swapaxes(1, -1)
        if not np.isfinite(logits).all() or (labels and max(2, logits.shape[-1]) != max(2, len(labels))):
            raise ValueError("it does not give one finite logit for each label")


@contextmanager
def _blaming(version: ModelVersion) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if explain_outage(error):
            raise
        raise BrokenVersion(f"{uri_of(version)} does not work: {str(error).rstrip('.')}.") from error


def is_intact(version: ModelVersion) -> bool:
    """Checks a version of which the caller has a copy. One that is not intact is tagged so."""
    try:
        with proven(version, on_its_provider=False) as folder, _blaming(version):
            read_report(folder)
        return True
    except BrokenVersion as error:
        log.warning("%s A sound copy takes its place.", error)
        MlflowClient().set_model_version_tag(version.name, version.version, tags.BROKEN, str(error)[:1000])
        return False


def _upload(run_id: str, name: str, shipped: Bundle, report: Report, recipe: Recipe, findings: Findings | None) -> str:
    client = MlflowClient()
    experiment_id = client.get_run(run_id).info.experiment_id
    # MLflow takes no dots in the name of a logged model.
    logged = client.create_logged_model(experiment_id, name.replace(".", "-"), run_id, tags={tags.KIND: "model"})
    with tempfile.TemporaryDirectory() as folder:
        identity = Model(artifact_path=logged.artifact_location, run_id=run_id, model_id=logged.model_id)
        save_package(Path(folder, "model"), shipped, report, recipe, identity)
        if findings:
            Path(folder, "model", FINDINGS).write_text(findings.model_dump_json(), encoding="utf-8")
        client.log_model_artifacts(logged.model_id, f"{folder}/model")
    client.finalize_logged_model(logged.model_id, "READY")
    return str(logged.model_id)


def _describe(report: Report) -> str:
    return f"{report.speedup:.2f}× in {report.precision}, {in_ms(report.student.median_ms)}, {report.quality}"


def uri_of(version: ModelVersion) -> str:
    return f"models:/{version.name}/{version.version}"


def hash_inputs(teacher_sha256: str, data_sha256: str, recipe: Recipe) -> str:
    """The code is no part of it, so an upgrade lifts no guard."""
    return hash_parts([teacher_sha256, data_sha256, _lasting_json(recipe, "recipe", _NOT_INPUTS)])


def hash_bundle(bundle: Bundle) -> str:
    return bundle.digest_with(_lasting_json(bundle.spec, "spec"))


def _lasting_json(record: Record, kind: str, exclude: dict[str, Any] | None = None) -> bytes:
    """What the first release wrote, and of the keys added since only those that are not at their defaults."""

    def pick(first: dict[str, Any], values: dict[str, Any], changed: dict[str, Any]) -> dict[str, Any]:
        later = {key: changed[key] for key in sorted(changed.keys() - first.keys())}
        return {
            key: pick(inner, values[key], changed.get(key, {})) if inner else values[key]
            for key, inner in first.items()
            if key in values
        } | later

    dumps = (record.model_dump(mode="json", exclude=exclude, exclude_defaults=brief) for brief in (False, True))
    return to_json(pick(_FIRST_KEYS[kind], *dumps))
