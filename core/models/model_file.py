"""The file that a runtime loads, which travels by its path. It needs no PyTorch."""

import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np

from slimgate.core.serving.graphs import GGUF


class ModelFile:
    """Lies in a temporary folder that lasts as long as this object. Nothing changes it once it is written."""

    def __init__(self, name: str, copy_from: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="slimgate-"), name)
        weakref.finalize(self, shutil.rmtree, self.path.parent, ignore_errors=True)
        if copy_from:
            self._copy(copy_from, self.path.parent)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self._paths())

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    def contents(self) -> list[memoryview]:
        return [np.memmap(path, mode="r").data for path in self._paths()]

    def save(self, folder: Path) -> list[str]:
        """Gives the names of the files that it has written."""
        return self._copy(self.path.parent, folder)

    def _paths(self) -> list[Path]:
        return sorted(self.path.parent.iterdir())

    def _copy(self, source: Path, target: Path) -> list[str]:
        names = self.path.name, f"{self.path.name}.data"  # Large weights may lie beside the file.
        return [shutil.copyfile(source / name, target / name).name for name in names if (source / name).exists()]


class GgufFile(ModelFile):
    def __init__(self, copy_from: Path | None = None) -> None:
        super().__init__(GGUF, copy_from)
