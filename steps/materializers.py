"""How artifacts are stored: JSON, safetensors and ONNX, never pickle. Their content hashes are the cache keys."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from zenml.enums import ArtifactType
from zenml.materializers.base_materializer import BaseMaterializer

from slimgate.core.base.errors import Fault
from slimgate.core.base.hashing import hash_parts, hash_tensors
from slimgate.core.base.process_memory import release_freed
from slimgate.core.base.record import Record
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.known import Known
from slimgate.core.pruning.student import GatedStudent
from slimgate.core.reports.pick import Pick
from slimgate.steps.integrity import is_intact, retire_producer, upload, write_checksums

_RECORD = "record.json"


class _FolderMaterializer(BaseMaterializer):
    """Stores the files that `write` makes with their hashes, and checks those before `read`."""

    SKIP_REGISTRATION = True

    def write(self, data: Any, folder: Path) -> None:
        raise NotImplementedError

    def read(self, data_type: type[Any], folder: Path) -> Any:
        raise NotImplementedError

    def save(self, data: Any) -> None:
        release_freed()  # The step has just ended.
        with TemporaryDirectory() as folder:
            self.write(data, Path(folder))
            write_checksums(Path(folder))
            for path in Path(folder).iterdir():
                upload(self.artifact_store, path, f"{self.uri}/{path.name}")

    def load(self, data_type: type[Any]) -> Any:
        with TemporaryDirectory() as folder:
            if not is_intact(self.artifact_store, self.uri, copy_to=Path(folder)):
                retire_producer(self.uri)
                raise Fault(f"The artifact {self.uri} is missing or damaged. The next run computes it again.")
            return self.read(data_type, Path(folder))


class FlagMaterializer(_FolderMaterializer):
    """Stores a boolean. It is not registered, so that the booleans of other pipelines stay ZenML's."""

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
        return Bundle.open_sharing(folder)

    def compute_content_hash(self, data: Bundle) -> str:
        return data.digest


class GatedStudentMaterializer(_FolderMaterializer):
    ASSOCIATED_TYPES = (GatedStudent,)
    ASSOCIATED_ARTIFACT_TYPE = ArtifactType.MODEL
    SKIP_REGISTRATION = False

    def write(self, data: GatedStudent, folder: Path) -> None:
        data.save(folder)

    def read(self, data_type: type[Any], folder: Path) -> GatedStudent:
        return GatedStudent.open(folder)

    def compute_content_hash(self, data: GatedStudent) -> str:
        measured = (record.model_dump_json() for record in (data.cost, *data.rivals, *filter(None, [data.as_cut])))
        return hash_parts([data.bundle.digest, hash_tensors(data.logits), *measured])


class KnownMaterializer(_FolderMaterializer):
    ASSOCIATED_TYPES = (Known,)
    ASSOCIATED_ARTIFACT_TYPE = ArtifactType.MODEL
    SKIP_REGISTRATION = False

    def write(self, data: Known, folder: Path) -> None:
        data.save(folder)

    def read(self, data_type: type[Any], folder: Path) -> Known:
        return Known.open(folder)

    def compute_content_hash(self, data: Known) -> str:
        return data.digest


class PickMaterializer(_FolderMaterializer):
    ASSOCIATED_TYPES = (Pick,)
    ASSOCIATED_ARTIFACT_TYPE = ArtifactType.MODEL
    SKIP_REGISTRATION = False

    def write(self, data: Pick, folder: Path) -> None:
        data.save(folder)

    def read(self, data_type: type[Any], folder: Path) -> Pick:
        return Pick.open(folder)

    def compute_content_hash(self, data: Pick) -> str:
        return hash_parts([data.decision.model_dump_json(), data.bundle.digest if data.bundle else ""])
