"""Images and containers with no daemon and no registry: buildah, on a Debian 12 that debootstrap makes."""

import ast
import functools
import json
import os
import re
import ssl
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.cluster.servers import end

ROOT = Path(__file__).parents[2]
STORAGE = Path(sys.prefix) / "images"  # It outlasts a run of the tests, so unchanged layers are not built again.
BARE, WITH_PYTHON = "localhost/bare", "localhost/python"
NO_COMPILER = "for name in cc gcc g++ clang; do if command -v $name; then exit 1; fi; done"
_BUILDAH = ["buildah", f"--root={STORAGE}/layers", f"--runroot={STORAGE}/state"]
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def buildah(*arguments):
    return subprocess.run(
        [*_BUILDAH, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()


def make_bases():
    """`BARE` has Debian's own Python and make. `WITH_PYTHON` also has pip on its path, as the official images do."""
    if WITH_PYTHON in buildah("images", "--format={{.Name}}"):
        return
    container = buildah("from", "scratch")
    packages = "--include=python3,python3-venv,ca-certificates,make"
    subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", buildah("mount", container)], check=True)
    buildah("config", f"--env=PATH={_SYSTEM_PATH}", container)
    buildah("commit", "--quiet", container, BARE)
    buildah("run", "--isolation=chroot", container, "python3", "-m", "venv", "/venv")
    buildah("config", f"--env=PATH=/venv/bin:{_SYSTEM_PATH}", container)
    buildah("commit", "--quiet", "--rm", container, WITH_PYTHON)


def build(target, dockerfile=ROOT / "k8s/Dockerfile"):
    name = f"localhost/slimgate-{target}"
    options = ["--isolation=chroot", "--pull-never", "--layers", f"--build-arg=PYTHON={WITH_PYTHON}"]
    options += [f"--ignorefile={ROOT}/k8s/Dockerfile.dockerignore", *_volume_options(access_to_packages())]
    subprocess.run(
        [*_BUILDAH, "bud", *options, f"--file={dockerfile}", f"--target={target}", f"--tag={name}", ROOT], check=True
    )
    return name


def size_of(image):
    """Unpacked, in bytes."""
    manifest = json.loads(json.loads(buildah("inspect", "--type=image", image))["Manifest"])
    return sum(layer["size"] for layer in manifest["layers"])


@functools.cache
def access_to_packages():
    """The mounts with which pip in a container finds packages as it does on this machine."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    pairs = (line.partition("=") for line in listing.splitlines())
    settings = {key.rpartition(".")[2]: ast.literal_eval(value) for key, _, value in pairs}
    STORAGE.mkdir(exist_ok=True)
    (STORAGE / "pip.conf").write_text("[global]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items()))
    paths = [Path(ssl.get_default_verify_paths().openssl_capath).resolve()]
    for word in " ".join(settings.values()).split():
        if re.match("(file://)?/", word):
            path = Path(word.removeprefix("file://"))
            paths.append(path.parent if path.name == "simple" else path)  # An index links to the files beside it.
    outermost = [path for path in paths if path.exists() and not set(path.parents) & set(paths)]
    return {"/etc/pip.conf": f"{STORAGE}/pip.conf:ro"} | {str(path): f"{path}:ro" for path in outermost}


def _volume_options(mounts):
    options = []
    for inside, outside in mounts.items():
        source, _, mode = str(outside).partition(":")
        options.append(f"--volume={source}:{inside}:{mode or 'rw'}")
    return options


class Containers(ExitStack):
    """Each command gets a new container, with the image's own user and variables."""

    def start(self, image, command, *, variables=None, mounts=None, options=(), offline=False, log=subprocess.PIPE):
        """`mounts` gives for each path inside the one outside, which may end in `:ro`."""
        container = buildah("from", "--pull-never", "--quiet", image)
        self.callback(buildah, "rm", container)
        options = [*options, *_volume_options(mounts or {}), *(f"--env={x}={y}" for x, y in (variables or {}).items())]
        run = [*["unshare", "--net"] * offline, *_BUILDAH, "run", "--isolation=chroot", *options, container, "--"]
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(
            [*run, *command], env={"PATH": os.environ["PATH"]}, start_new_session=True, **streams
        )
        self.callback(end, process)
        return process

    def output(self, image, script, **options):
        """Of a shell script that must succeed."""
        process = self.start(image, ["sh", "-ec", script], **options)
        output = process.communicate()[0]
        assert process.returncode == 0, output[-8000:]
        return output


def open_folder(path):
    """One that the image's user may write to, as to a pod's empty volume."""
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o777)
    return path
