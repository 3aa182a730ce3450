"""Open a bundle with the class that serves its task."""

import json
from pathlib import Path

from slimgate.core.serving import generation, photos, sequences, whole_samples, within_texts
from slimgate.core.serving.graphs import Graphs
from slimgate.core.serving.served import Served
from slimgate.core.serving.tasks import BUILT_IN

# These are imported at once, as the folder of a registered version's code may be gone by the time of a later import.
_MODULES = {x.__name__.rpartition(".")[2]: x for x in (generation, photos, sequences, whole_samples, within_texts)}


def open_served(folder: Path, graphs: Graphs, batch_size: int) -> Served | None:
    """Gives None for a model that takes only tensors, such as a module of the user's own."""
    task = json.loads((folder / "manifest.json").read_bytes())["architecture"].get("task", "image-classification")
    served = BUILT_IN[task].served if task in BUILT_IN else None
    if served is None:
        return None
    module, name = served.split(":")
    return getattr(_MODULES[module], name)(folder, graphs, batch_size)
