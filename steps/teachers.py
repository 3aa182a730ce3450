"""Find the teacher from within a step: in MLflow's registry too, and again on another machine."""

import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from slimgate.core.base.errors import Fault, InputError
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.mirror import cache_folder
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.source import CHECKPOINT_SUFFIXES, TeacherSource, locate_teacher
from slimgate.steps.faults import tracking_address


def locate(config: ModelConfig) -> TeacherSource:
    if not config.id.startswith("models:/"):
        return locate_teacher(config)
    uri, folder = _fetch_version(config.id)
    source = locate_teacher(config.model_copy(update={"id": str(_find_model(uri, folder, config))}))
    return source.model_copy(update={"origin": config.model_copy(update={"id": uri})})


def find_again(source: TeacherSource) -> TeacherSource:
    """The step that found the weights may have run on a machine that shares no disk with this one."""
    if source.is_at_hand:
        return source
    again = locate(source.origin)
    if again.digest != source.digest:
        raise Fault(f"The teacher {source.origin.id} has changed since this run began. Start it again.")
    return again


def _fetch_version(reference: str) -> tuple[str, Path]:
    """The version's own URI, which no moved alias changes, and its files."""
    # Imported here so that the other steps do not wait for MLflow.
    from slimgate.steps.tracking import tags
    from slimgate.steps.tracking.listing import find_version
    from slimgate.steps.tracking.versions import downloaded

    version = find_version(reference)
    uri = f"models:/{version.name}/{version.version}"
    if tags.BUNDLE in version.tags:
        raise InputError(f"{uri} is a student of slimgate. Compress its teacher again, with the new target.")
    folder = cache_folder("registry") / hash_parts([tracking_address(), uri, str(version.creation_timestamp)])[:32]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with downloaded(version) as files, tempfile.TemporaryDirectory(dir=folder.parent) as staging:
                # MLflow's transformers flavor keeps tokenizer and processor apart from the model.
                for component in files.glob("components/*/") if (files / "model").is_dir() else ():
                    shutil.copytree(component, files / "model", dirs_exist_ok=True)
                shutil.copytree(files, Path(staging, "files")).rename(folder)
    return uri, folder


def _find_model(uri: str, folder: Path, config: ModelConfig) -> Path:
    if config.architecture:
        found = [path for path in folder.rglob("*") if path.name.endswith(CHECKPOINT_SUFFIXES)]
    else:
        found = [path.parent for path in folder.rglob("config.json")]
    if len(found) != 1:
        raise InputError(
            f"{uri} must hold one saved model of timm or transformers, with its config.json, "
            f"or one checkpoint whose model.architecture you name. It holds {len(found)}."
        )
    return found[0]
