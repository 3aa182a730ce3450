"""The identity of the code that a run's results come from."""

from pathlib import Path

from slimgate import core
from slimgate.core.base.hashing import hash_code, hash_parts, library_versions
from slimgate.core.base.record import Record


class Code(Record):
    sha256: str  # This covers slimgate, and the user's own modules.
    slimgate_sha256: str
    libraries: dict[str, str]

    @classmethod
    def here(cls, own_modules_sha256: str) -> "Code":
        ours = hash_code(Path(core.__file__).parent, Path(__file__).parent)
        return cls(sha256=hash_parts([ours, own_modules_sha256]), slimgate_sha256=ours, libraries=library_versions())

    @property
    def is_here(self) -> bool:
        ours = self.here("")
        return (self.slimgate_sha256, self.libraries) == (ours.slimgate_sha256, ours.libraries)
