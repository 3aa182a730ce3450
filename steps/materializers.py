"""How artifacts are stored: JSON, safetensors and ONNX, never pickle. Their content hashes are the cache keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import load_file, save_file
from zenml.enums import ArtifactType
from zenml.materializers.base_materializer import BaseMaterializer

from slimgate.core.export.bundle import Bundle
from slimgate.core.hashing import hash_parts, hash_tensors
from slimgate.core.latency.cost import CostModel
from slimgate.core.pruning.student import GatedStudent
from slimgate.core.record import Record

_RECORD, _GATES, _COST = "record.json", "gates.safetensors", "cost.json"


class RecordMaterializer(BaseMaterializer):
    ASSOCIATED_TYPES = (Record,)
    ASSOCIATED_ARTIFACT_TYPE = ArtifactType.DATA

    def save(self, data: Record) -> None:
        with self.artifact_store.open(f"{self.uri}/{_RECORD}", "wb") as file:
            file.write(data.model_dump_json().encode())

    def load(self, data_type: type[Any]) -> Any:
        with self.artifact_store.open(f"{self.uri}/{_RECORD}", "rb") as file:
            return data_type.model_validate_json(file.read())

    def compute_content_hash(self, data: Record) -> str:
        # Records that point at files have a digest, which leaves out where those files lie.
        return getattr(data, "digest", None) or hash_parts([data.model_dump_json()])


class BundleMaterializer(BaseMaterializer):
    ASSOCIATED_TYPES = (Bundle,)
    ASSOCIATED_ARTIFACT_TYPE = ArtifactType.MODEL

    def save(self, data: Bundle) -> None:
        with _upload(self) as folder:
            data.save(folder)

    def load(self, data_type: type[Any]) -> Bundle:
        with _download(self) as folder:
            return Bundle.open(folder)

    def compute_content_hash(self, data: Bundle) -> str:
        return data.digest


class GatedStudentMaterializer(BaseMaterializer):
    ASSOCIATED_TYPES = (GatedStudent,)
    ASSOCIATED_ARTIFACT_TYPE = ArtifactType.MODEL

    def save(self, data: GatedStudent) -> None:
        with _upload(self) as folder:
            data.bundle.save(folder)
            save_file({name: values.clone() for name, values in data.logits.items()}, folder / _GATES)
            (folder / _COST).write_text(data.cost.model_dump_json())

    def load(self, data_type: type[Any]) -> GatedStudent:
        with _download(self) as folder:
            bundle, stored = Bundle.open(folder), load_file(folder / _GATES)
            # The order of the sites decides which random numbers each one draws.
            logits = {site.name: stored[site.name].clone() for site in bundle.structure.sites if site.name in stored}
            return GatedStudent(bundle, logits, CostModel.model_validate_json((folder / _COST).read_text()))

    def compute_content_hash(self, data: GatedStudent) -> str:
        return hash_parts([data.bundle.digest, hash_tensors(data.logits), data.cost.model_dump_json()])


@contextmanager
def _upload(materializer: BaseMaterializer) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        yield Path(folder)
        for path in Path(folder).iterdir():
            with materializer.artifact_store.open(f"{materializer.uri}/{path.name}", "wb") as file:
                file.write(path.read_bytes())


@contextmanager
def _download(materializer: BaseMaterializer) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        for name in map(str, materializer.artifact_store.listdir(materializer.uri)):
            with materializer.artifact_store.open(f"{materializer.uri}/{name}", "rb") as file:
                Path(folder, name).write_bytes(file.read())
        yield Path(folder)
