"""How artifacts are stored: JSON, safetensors and ONNX, never pickle. Their content hashes are the cache keys."""

import ctypes
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import load_file, save_file
from zenml.enums import ArtifactType
from zenml.materializers.base_materializer import BaseMaterializer

from slimgate.core.errors import Fault
from slimgate.core.export.bundle import Bundle
from slimgate.core.hashing import hash_parts, hash_tensors
from slimgate.core.latency.cost import CostModel
from slimgate.core.pruning.student import GatedStudent
from slimgate.core.record import Record
from slimgate.steps.integrity import intact_files, retire_producer, write_checksums

_RECORD, _GATES, _COST = "record.json", "gates.safetensors", "cost.json"


class _FolderMaterializer(BaseMaterializer):
    """Stores the files that `write` makes with their hashes, and checks those before `read`."""

    SKIP_REGISTRATION = True

    def write(self, data: Any, folder: Path) -> None:
        raise NotImplementedError

    def read(self, data_type: type[Any], folder: Path) -> Any:
        raise NotImplementedError

    def save(self, data: Any) -> None:
        # The step has just ended, and glibc would keep the gigabytes that it freed through all later ones.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        with TemporaryDirectory() as folder:
            self.write(data, Path(folder))
            write_checksums(Path(folder))
            for path in Path(folder).iterdir():
                with path.open("rb") as source, self.artifact_store.open(f"{self.uri}/{path.name}", "wb") as target:
                    shutil.copyfileobj(source, target)

    def load(self, data_type: type[Any]) -> Any:
        names = intact_files(self.artifact_store, self.uri)
        if names is None:
            retire_producer(self.uri)
            raise Fault(f"The artifact {self.uri} is missing or damaged. The next run computes it again.")
        with TemporaryDirectory() as folder:
            for name in names:
                with self.artifact_store.open(f"{self.uri}/{name}", "rb") as source, Path(folder, name).open("wb") as x:
                    shutil.copyfileobj(source, x)
            return self.read(data_type, Path(folder))


class FlagMaterializer(_FolderMaterializer):
    """Not registered, so that the booleans of other pipelines stay ZenML's."""

    ASSOCIATED_TYPES = (bool,)

    def write(self, data: bool, folder: Path) -> None:
        (folder / _RECORD).write_text(json.dumps(data))

    def read(self, data_type: type[Any], folder: Path) -> Any:
        return json.loads((folder / _RECORD).read_text())

    def compute_content_hash(self, data: bool) -> str:
        return hash_parts([str(data)])


class RecordMaterializer(_FolderMaterializer):
    ASSOCIATED_TYPES = (Record,)
    ASSOCIATED_ARTIFACT_TYPE = ArtifactType.DATA
    SKIP_REGISTRATION = False

    def write(self, data: Record, folder: Path) -> None:
        (folder / _RECORD).write_bytes(data.model_dump_json().encode())

    def read(self, data_type: type[Any], folder: Path) -> Any:
        return data_type.model_validate_json((folder / _RECORD).read_bytes())

    def compute_content_hash(self, data: Record) -> str:
        # Records that point at files have a digest, which leaves out where those files lie.
        return getattr(data, "digest", None) or hash_parts([data.model_dump_json()])


class BundleMaterializer(_FolderMaterializer):
    ASSOCIATED_TYPES = (Bundle,)
    ASSOCIATED_ARTIFACT_TYPE = ArtifactType.MODEL
    SKIP_REGISTRATION = False

    def write(self, data: Bundle, folder: Path) -> None:
        data.save(folder)

    def read(self, data_type: type[Any], folder: Path) -> Bundle:
        return Bundle.open(folder)

    def compute_content_hash(self, data: Bundle) -> str:
        return data.digest


class GatedStudentMaterializer(_FolderMaterializer):
    ASSOCIATED_TYPES = (GatedStudent,)
    ASSOCIATED_ARTIFACT_TYPE = ArtifactType.MODEL
    SKIP_REGISTRATION = False

    def write(self, data: GatedStudent, folder: Path) -> None:
        data.bundle.save(folder)
        save_file({name: values.clone() for name, values in data.logits.items()}, folder / _GATES)
        (folder / _COST).write_text(data.cost.model_dump_json())

    def read(self, data_type: type[Any], folder: Path) -> GatedStudent:
        bundle, stored = Bundle.open(folder), load_file(folder / _GATES)
        # The order of the sites decides which random numbers each one draws.
        logits = {site.name: stored[site.name].clone() for site in bundle.structure.sites if site.name in stored}
        return GatedStudent(bundle, logits, CostModel.model_validate_json((folder / _COST).read_text()))

    def compute_content_hash(self, data: GatedStudent) -> str:
        return hash_parts([data.bundle.digest, hash_tensors(data.logits), data.cost.model_dump_json()])
