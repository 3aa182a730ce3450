"""The method, with no ZenML and no MLflow. Only the names below are public."""

import sys
from typing import TYPE_CHECKING

from slimgate.core.base.errors import InputError, Withheld
from slimgate.core.base.forwarding import Forwarder, lazy_exports

if TYPE_CHECKING:
    from slimgate.core.models.bundle import load
    from slimgate.core.run.in_process import compress
    from slimgate.core.structure.families.sublayers import Sublayer
    from slimgate.core.tasks.own import Task

__all__ = ["InputError", "Sublayer", "Task", "Withheld", "compress", "load"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Sublayer": "structure.families.sublayers",
        "compress": "run.in_process",
        "load": "models.bundle",
        "Task": "tasks.own",
    },
)
sys.meta_path.append(Forwarder())
