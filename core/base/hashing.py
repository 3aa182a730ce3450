"""Content hashes: the same content gives the same hash on every machine."""

import hashlib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_NUMERIC_LIBRARIES = (
    "gguf",
    "llama-cpp-python",
    "numpy",
    "onnx",
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxscript",
    "openvino",
    "pillow",
    "timm",
    "tokenizers",
    "torch",
    "torchvision",
    "transformers",
)


def hash_parts(parts: Iterable[str | bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_tensors(tensors: dict[str, "torch.Tensor"]) -> str:
    import torch  # The import is here because a server checks files with no PyTorch.

    return hash_parts(
        hash_parts(
            [name, str(tensor.shape), tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data]
        )
        for name, tensor in sorted(tensors.items())
    )


def hash_code(*packages: Path) -> str:
    return hash_parts(
        hash_parts([path.relative_to(package).as_posix(), path.read_bytes()])
        for package in packages
        for path in sorted(package.rglob("*.py"))
    )


def library_versions() -> dict[str, str]:
    """The installed versions of the libraries that can change a result."""
    return {name: found.version for name in _NUMERIC_LIBRARIES for found in metadata.distributions(name=name)}
