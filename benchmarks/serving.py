"""What a photo costs through a registered version, beside the work that no server can avoid."""

import io
import statistics
import time
from functools import partial
from pathlib import Path

import mlflow
from PIL import Image

from benchmarks.common import RUNS
from benchmarks.page import Lines
from benchmarks.whole_runs import new_folder, run_slimgate
from slimgate.core.serving.pixels import prepare

_PHOTOS = 150


def measure_photo(data: Path) -> Lines:
    """The teacher itself is registered, by a run that prunes nothing."""
    folder, keys = new_folder("serving"), RUNS["resnet18-2x"].keys(data)
    keys |= {"target.speedup": 1, "effort": 0.05, "profile.plans": 4, "tracking.model_name": "photos"}
    run_slimgate(folder, keys)
    mlflow.set_tracking_uri(f"sqlite:///{folder / '.slimgate/mlflow.db'}")
    model = mlflow.pyfunc.load_model("models:/photos/1")
    session, rules = model.get_raw_model(), model.metadata.metadata["preprocessing"]
    seconds: dict[str, list[float]] = {"decoding": [], "bare session": [], "through pyfunc": []}
    for path in sorted((data / "imagewoof/val").rglob("*.*"))[:_PHOTOS]:
        content, pixels = path.read_bytes(), {"images": prepare(path.read_bytes(), rules)[None]}
        calls = partial(_decode, content), partial(session.run, None, pixels), partial(model.predict, [content])
        for found, call in zip(seconds.values(), calls, strict=True):
            start = time.perf_counter()
            call()
            found.append(time.perf_counter() - start)
    decoding, bare, whole = medians = [1000 * statistics.median(found) for found in seconds.values()]
    line = {name: f"{median:.2f} ms" for name, median in zip(seconds, medians, strict=True)}
    yield "Serving a photo", {"model": "ResNet-18 at 160 px"} | line | {"ratio": f"{whole / (decoding + bare):.2f}"}


def _decode(content: bytes) -> None:
    """Decodes the photo, and does not resize it."""
    Image.open(io.BytesIO(content)).load()
