"""Fetch the wheels that `make gpu-check` needs on a machine with no network and only the usual numeric libraries."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACK = Path(__file__).parents[1] / ".gpu-pack"
# These are too large to travel, and an image for machine learning has them.
EXPECTED = ("torch", "torchvision", "onnx", "onnxruntime", "pyarrow", "pandas", "scikit-learn", "matplotlib")
_FOR_THE_PIPELINE = ("mlflow", "onnxruntime-gpu", "sqlalchemy", "zenml")
_FOR_THE_SERVER = ("fastapi", "prometheus-client", "python-multipart", "uvicorn")
_FOR_WRITTEN_TEXTS = ("av", "jiwer", "sacrebleu", "sentencepiece", "whisper-normalizer")  # Those run only on a CPU.
_FOR_DOWNLOADS = ("hf-xet", "kernels")
_MOST_BYTES = 64 * 2**20
_GLIBC_VERSIONS = range(17, 29)


def requirements_of(name: str, extras: Iterable[str] = ()) -> list[Requirement]:
    found = map(Requirement, metadata.requires(name) or ())
    return [x for x in found if not x.marker or any(x.marker.evaluate({"extra": extra}) for extra in ("", *extras))]


def with_their_own(requirements: list[Requirement], without: Iterable[str] = ()) -> set[str]:
    """The names of these packages and of all that they need, as they are installed here."""
    names, seen, waiting = set(), set(), list(requirements)
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name not in without and (name, *requirement.extras) not in seen:
            names.add(name)
            seen.add((name, *requirement.extras))
            waiting += requirements_of(name, requirement.extras)
    return names


def packages_to_carry() -> list[str]:
    """What the expected libraries need themselves is there too."""
    there = with_their_own([Requirement(name) for name in EXPECTED if name != "onnxruntime"]) | {"onnxruntime"}
    wanted = [*requirements_of("slimgate", ["transformers"]), Requirement("pytest"), Requirement("hypothesis")]
    return sorted(
        with_their_own(
            wanted, without={*there, *_FOR_THE_PIPELINE, *_FOR_THE_SERVER, *_FOR_WRITTEN_TEXTS, *_FOR_DOWNLOADS}
        )
    )


def size_of_pack() -> int:
    """Counts the repository's own files as well, since they travel too."""
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=PACK.parent, text=True).split("\0")
    return sum(path.stat().st_size for path in [*PACK.iterdir(), *map(PACK.parent.joinpath, listed)] if path.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the version on that machine (default: %(default)s)")
    python = parser.parse_args().python
    shutil.rmtree(PACK, ignore_errors=True)
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--dest={PACK}"]
    options += [f"--platform=manylinux_2_{minor}_x86_64" for minor in _GLIBC_VERSIONS]
    options += ["--platform=manylinux2014_x86_64"]  # The older name of 2_17.
    # The versions that are installed here, unless that Python is too old for one.
    pinned = [f"{name}<={metadata.version(name)}" for name in packages_to_carry()]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *pinned], check=True)
    size = size_of_pack()
    print(f"{PACK.name} holds {len(pinned)} wheels. With the repository, that is {size / 2**20:.1f} MiB.")
    if size > _MOST_BYTES:
        raise SystemExit(f"That is over {_MOST_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
